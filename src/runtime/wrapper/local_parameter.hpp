#pragma once

#include "runtime/trainer/parameter.hpp"

namespace rankwise::parallel {

/// What one rank has of a parameter, in the order of the flattened whole.
struct Holding {
  /// From one tensor for each piece. It needs no other rank.
  Holding(const Parameter& parameter, const Parameter::Locals& locals);

  at::Tensor data;                                          ///< Flat, unless it is the whole.
  std::vector<std::pair<std::int64_t, std::int64_t>> runs;  ///< The start and length of each stretch of the whole.
  bool is_whole = false;
};

}  // namespace rankwise::parallel
