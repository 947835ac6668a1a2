#pragma once

#include "check/judge/judged_pair.hpp"

// Judges what lasts between steps: buffers, kept models, optimizer state, learning rates and saved files.
namespace rankwise::check {

/// A step in which some ranks have a learning rate that the reference does not have.
struct OtherRate {
  int iteration = 0;
  std::vector<int> ranks;
  double actual = 0;
  double reference = 0;
};

/// The first such step. Rates within `tolerance`, relative to the reference's, are equal.
std::optional<OtherRate> find_other_rate(const Comparison& comparison, double tolerance);

/// What the rest of the comparison has shown.
struct StateContext {
  std::optional<int> fault_iteration;  ///< Of the first fault in the samples, outputs, gradients or updates.
  const JudgedPair* origin = nullptr;  ///< Its tensor, if it has one.
  bool has_reference = true;           ///< Without one, only what a resumed run has restored can be judged.
  bool same_program = true;
  std::map<std::string, bool> is_read;  ///< For the buffers that a further run has tested: whether training reads them.
};

struct StateJudgement {
  JudgedPairs origins;  ///< The faults of the first iteration that has any, if they precede the context's.
  /// What differs and is no fault, with the reason.
  std::map<const JudgedPair*, const char*> excused;
  /// Buffers that differ before any fault, and that are one only if training reads them.
  std::set<std::string> untested_buffers;
};

/// `judged` has the comparison's `state`, in order.
StateJudgement judge_state(const Comparison& comparison, const std::vector<JudgedPair>& judged,
                           const StateContext& context);

}  // namespace rankwise::check
