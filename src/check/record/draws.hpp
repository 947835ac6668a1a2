#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

// Watches ATen's random operators: their results, and the draw from which each initial weight comes.
//
// A draw is an outermost operator with the tag `nondeterministic_seeded` whose result is random numbers alone, unlike
// that of dropout or attention. Its fingerprint stands for its size and its first values.
namespace rankwise::check {

/// Gets the operator's name, its result, which it may overwrite, and its fingerprint, on whichever thread drew.
using DrawObserver = std::function<void(const std::string& name, const at::Tensor& result, const std::string& print)>;

/// An empty observer ends the watch. No other thread may draw during this call.
void watch_draws(DrawObserver observer);

/// Starts or stops following draws through the calling thread's operators. Only that thread may call the next two.
/// Returns the fingerprints of all draws that have been followed.
std::vector<std::string> track_origins(bool is_on);

/// The fingerprint of the draw that the values in `tensor` were made from, or "".
std::string origin_of(const at::Tensor& tensor);

/// Whether the last operator allocated `tensor`, so that nothing can have written it.
bool is_unwritten(const at::Tensor& tensor);

}  // namespace rankwise::check
