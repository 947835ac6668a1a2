#pragma once

#include "check/explain/output_gradients.hpp"
#include "check/judge/judged_pair.hpp"

// Places a fault inside the backward pass, by the gradients of the modules' outputs.
namespace rankwise::check {

struct BackwardPlace {
  size_t origin = 0;          ///< The wrong gradient of a weight that is nearest to the fault.
  std::string evidence;       ///< Empty if the outputs' gradients show nothing.
  std::vector<int> ranks;     ///< Empty unless the fault begins on only some ranks.
  bool is_at_weight = false;  ///< The gradient that reaches the weight's module is right.
};

/// `origins` are the wrong gradients of weights, in the order in which they are completed.
BackwardPlace place_in_backward_pass(const Comparison& comparison, const std::vector<OutputGradient>& gradients,
                                     const std::vector<JudgedPair>& origins);

}  // namespace rankwise::check
