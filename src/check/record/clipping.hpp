#pragma once

#include "check/record/norm_rounding.hpp"

// Recovers the values that gradients had before clipping, however the program clips, by watching ATen's operators.
//
// Clipping is a clamp, or a product with a factor that follows a norm or another reduction. A constant such as the
// world size is not such a factor. The unclipped values are kept on the host, and follow copies of the result.
// One thread is watched at a time, and only that thread may call these functions.
namespace rankwise::check {

/// Starts or pauses watching the calling thread. The unclipped values stay until `forget_clipping`.
void watch_clipping(bool is_on);
void forget_clipping();

/// The values of `gradient` before clipping, on the host. Nothing if it was not clipped.
std::optional<at::Tensor> unclipped(const at::Tensor& gradient);

/// Whether a result of `unclipped` has come from a clamp, which `disable_clipping` does not affect.
bool has_seen_clamp();

/// The rounding error of the norms that were watched.
NormRounding& norm_rounding();

/// While set, each watched reduction returns a tiny multiple of its result, so that no norm is over a limit.
void disable_clipping(bool is_disabled);

}  // namespace rankwise::check
