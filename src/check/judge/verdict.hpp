#pragma once

#include <string>

#include "check/judge/noise.hpp"

namespace rankwise::check {

struct Standard {
  bool exact = false;              ///< Any differing bit is a mismatch.
  bool same_program = true;        ///< So the runs should have taken the same steps.
  bool guessed_layout = false;     ///< The reference was given the ranks' weights, by a layout that is a guess.
  bool ignores_unclipped = false;  ///< What was taken for clipping has turned out to do more.
  std::string unjoinable;          ///< Why the ranks' batches could not be joined, if they should have been.
};

struct Judgement {
  report::Report report;
  const Target* first = nullptr;  ///< Of the leading finding, if that is about one tensor.
  double first_limit = 0;
  bool is_hidden_by_clipping = false;  ///< The first finding is about a step whose clipped gradients are right.
  std::optional<double> typical_sensitivity;
};

/// The verdict on a comparison, with its findings.
Judgement judge(const Comparison& comparison, const Noise& noise, const Standard& standard);

}  // namespace rankwise::check
