#pragma once

#include "check/align/parameter_layout.hpp"
#include "check/align/samples.hpp"

// The result of alignment: every tensor of the reference paired with the ranks' shards of it, and their distances.
namespace rankwise::check {

/// Two aligned runs, before any judgement of what rounding explains. The runs must outlive the comparison.
struct Comparison {
  const Run* reference = nullptr;
  const Run* actual = nullptr;
  ParameterLayout layout;
  int iterations = 0;             ///< The number that both runs finished.
  bool forward_only = false;      ///< One run or both computed no gradients.
  std::vector<TensorPair> pairs;  ///< In order of execution.
  bool has_later_calls = false;   ///< Both programs ended by themselves, so the calls after the last step count.
  std::vector<SampleMismatch> sample_mismatches;
  /// In evaluation passes, where some ranks have as many other samples in place of the reference's.
  std::vector<SampleMismatch> evaluation_mismatches;
  bool batch_is_split = false;
  bool inputs_unaligned = false;
  std::set<const TensorEvent*> padded;  ///< The ranks' inputs and outputs for a batch that the reference pads further.
  std::vector<report::Unchecked> unchecked;       ///< One item for each tensor that was not compared.
  std::vector<std::string> inconclusive_reasons;  ///< Each rules out a passing verdict.
  std::map<int, int> steps;                       ///< The step of each iteration.

  /// The calls after the last step count as the beginning of the next.
  [[nodiscard]] int step_of(int iteration) const;
  [[nodiscard]] bool has_fact(const std::string& name) const { return reference->fact(name) || actual->fact(name); }

  /// Whether every rank has all the weights, all the samples and the same loss, so that nothing is split.
  [[nodiscard]] bool splits_nothing() const;
};

Comparison compare_runs(const Run& reference, const Run& actual);

/// The steps and iterations that a rank had finished at its last step.
struct StepCount {
  int steps = 0;
  int iterations = 0;
};
inline StepCount count_steps(const RankLog& log) {
  return log.steps.empty() ? StepCount{} : StepCount{log.steps.back().step + 1, log.steps.back().iteration + 1};
}

/// The number of iterations that every rank with an optimizer or a backward pass has finished.
int finished_iterations(const Run& run);

/// Adds the initial values, gradients and updates.
void add_parameter_pairs(Comparison& comparison);

/// Adds the models' inputs and the modules' outputs.
void add_activation_pairs(Comparison& comparison);

/// Whether the event is a gradient as it was before clipping.
bool is_unclipped(const TensorEvent& event);

}  // namespace rankwise::check
