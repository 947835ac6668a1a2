#pragma once

#include <string>
#include <vector>

#include "check/judge/layout.hpp"
#include "check/judge/target.hpp"

namespace rankwise::check {

/// How the samples that the ranks gave a model in one round differ from the reference's.
struct SampleGap {
  int round = 0;
  std::string name;     ///< Of the argument.
  tensor::Shape shape;  ///< The reference's.
  std::int64_t expected = 0;
  std::int64_t unseen = 0;   ///< Of those, on no rank.
  std::int64_t foreign = 0;  ///< Distinct samples that the reference does not have.
  std::vector<int> foreign_ranks;
  bool has_mixed_rank = false;       ///< One of those also has some of the reference's samples.
  std::vector<int> repeating_ranks;  ///< They hold samples that a lower rank holds too.

  /// The ranks' gradients are the reference's, but only because each does all the work.
  [[nodiscard]] bool is_only_waste() const { return unseen == 0 && foreign == 0; }
};

/// Two runs aligned and measured, before any judgement of what rounding explains. They must outlive it.
struct Comparison {
  const Run* reference = nullptr;
  const Run* actual = nullptr;
  Layout layout;
  int rounds = 0;                ///< That both runs finished.
  bool forward_only = false;     ///< One run or both computed no gradients.
  std::vector<Target> targets;   ///< In order of execution.
  bool has_later_calls = false;  ///< Both programs ended by themselves, so the calls after the last step count.
  std::vector<SampleGap> gaps;
  /// Of passes that trained nothing, where some ranks have as many other samples in place of the reference's.
  std::vector<SampleGap> evaluation_gaps;
  bool batch_is_split = false;
  bool inputs_unaligned = false;
  std::int64_t not_compared = 0;
  std::vector<report::Unchecked> unchecked;  ///< Says why, for each of those.
  std::vector<std::string> obstacles;        ///< Each rules out a pass.
  std::map<int, int> steps;                  ///< By round.

  /// The calls after the last step count as the beginning of the next.
  [[nodiscard]] int step_of(int round) const;
  void leave_out(std::string name, std::string why);

  /// Whether every rank has all the weights, all the samples and the same loss, so that nothing is split.
  [[nodiscard]] bool splits_nothing() const;
};

Comparison compare_runs(const Run& reference, const Run& actual);

/// The rounds that every rank with an optimizer or a backward pass has finished.
int finished_rounds(const Run& run);

/// Adds the initial values, gradients and updates.
void add_parameter_targets(Comparison& comparison);

/// Adds the models' inputs and the modules' outputs.
void add_activation_targets(Comparison& comparison);

}  // namespace rankwise::check
