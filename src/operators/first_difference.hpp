#pragma once

#include <optional>

#include "operators/log.hpp"

namespace rankwise::operators {

/// Whether `module` is `outer` or lies within it. The outermost module has the empty name.
bool is_within(const std::string& module, const std::string& outer);

/// The operator at which the ranks' forward pass begins to differ from the reference's, on the way to the last result
/// of `module`. Sums that differ by less than the relative `tolerance` are equal. Nothing if the sums cannot tell.
std::optional<TracedResult> first_difference(const std::vector<ProcessLog>& reference,
                                             const std::vector<ProcessLog>& actual, const std::string& module,
                                             double tolerance);

}  // namespace rankwise::operators
