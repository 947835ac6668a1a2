#pragma once

#include "operators/judge/call.hpp"

// A call computed again on the CPU in float64.
namespace rankwise::operators {

/// How the inputs of a float64 run differ from the call's.
struct Variant {
  /// Python numbers are first rounded to this dtype, as a kernel may do.
  at::ScalarType numbers = at::kDouble;
  double size = 0;  ///< The largest relative change of each input. Negative for the opposite changes.
  std::uint64_t seed = 0;
};

/// Whether the CPU's float64 kernel is another than the one that is judged.
bool has_reference(const Call& call, const Outputs& actual);

/// The same outputs as `actual`, each dense and in float64 or complex128. Throws if the CPU cannot compute them.
Outputs run_in_float64(const Call& call, const Outputs& actual, const Variant& variant = {});

/// For Traits::is_scatter: how often each element of the result, which has that shape, is written to. Float64.
at::Tensor count_writes(const Call& call, at::IntArrayRef shape);

}  // namespace rankwise::operators
