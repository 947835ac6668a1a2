#pragma once

#include <string>
#include <vector>

#include "parity/layout.hpp"
#include "parity/target.hpp"

namespace rankwise {

/// How the samples that the ranks gave a model in one round differ from the reference's.
struct SampleGap {
  int round = 0;
  std::string name;  ///< Of the argument.
  Shape shape;       ///< The reference's.
  std::int64_t expected = 0;
  std::int64_t unseen = 0;   ///< Of those, on no rank.
  std::int64_t foreign = 0;  ///< Distinct samples that the reference does not have.
  std::vector<int> foreign_ranks;
  std::vector<int> repeating_ranks;  ///< They hold samples that a lower rank holds too.

  /// The ranks' gradients are the reference's, but only because each does all the work.
  [[nodiscard]] bool is_only_waste() const { return unseen == 0 && foreign == 0; }
};

/// Two runs aligned and measured, before any judgement of what rounding explains. They must outlive it.
struct Comparison {
  const Run* reference = nullptr;
  const Run* actual = nullptr;
  Layout layout;
  int rounds = 0;               ///< That both runs finished.
  bool forward_only = false;    ///< One run or both computed no gradients.
  std::vector<Target> targets;  ///< In order of execution.
  std::vector<SampleGap> gaps;
  bool batch_is_split = false;
  bool inputs_unaligned = false;
  std::int64_t not_compared = 0;
  std::vector<std::string> obstacles;  ///< Each rules out a pass.

  [[nodiscard]] int step_of(int round) const;
  [[nodiscard]] bool same_bits() const;
};

Comparison compare_runs(const Run& reference, const Run& actual);

/// The rounds that every rank with an optimizer or a backward pass has finished.
int finished_rounds(const Run& run);

/// Adds the initial values, gradients and updates.
void add_parameter_targets(Comparison& comparison);

/// Adds the models' inputs and the modules' outputs.
void add_activation_targets(Comparison& comparison);

}  // namespace rankwise
