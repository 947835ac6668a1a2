#pragma once

#include "operators/judge/traits.hpp"

// Which calls are judged.
namespace rankwise::operators {

/// A hash of what a kernel may be chosen by: shapes, strides, alignment, dtypes, devices, grad mode and options. It
/// leaves out numbers such as a learning rate.
std::uint64_t signature_of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments);

/// Whether the call with this `number`, from 1, among those of its signature is in the sample.
bool is_sampled(std::int64_t number, std::int64_t elements);

/// Whether the host can judge a call with these tensors and that many further elements.
bool fits_memory(const std::vector<at::Tensor>& tensors, std::int64_t elements);
inline constexpr const char* kTooLarge = "its tensors would not fit the host's memory in float64";

/// Why a call cannot be judged, as far as its arguments tell. Null if it can.
const char* why_not_judged(const c10::OperatorHandle& op, const Traits& traits, c10::ArrayRef<c10::IValue> arguments,
                           const std::vector<at::Tensor>& tensors);

}  // namespace rankwise::operators
