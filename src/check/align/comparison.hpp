#pragma once

#include "check/align/parameter_layout.hpp"
#include "check/align/samples.hpp"

// The result of alignment: every tensor of the reference paired with the ranks' shards of it, and their distances.
namespace rankwise::check {

/// A tensor that one process saves, and that the ranks' file lacks in whole or in part.
struct SavedGap {
  int iteration = 0;
  report::Finding finding;
};

/// Why a pair is left out if TensorPair::measure fails.
inline constexpr const char* kUnalignedSketch =
    "only its sketch was kept, which does not fit the way in which it is split";

/// Two aligned runs, before any judgement of what rounding explains. The runs must outlive the comparison.
struct Comparison {
  const Run* reference = nullptr;
  const Run* actual = nullptr;
  ParameterLayout layout;
  int iterations = 0;             ///< The number that both runs finished.
  bool forward_only = false;      ///< One run or both computed no gradients.
  std::vector<TensorPair> pairs;  ///< In order of execution.
  bool both_ended = false;        ///< Both programs ended by themselves, after as many iterations.
  bool has_later_calls = false;   ///< They did so after further calls, which count too.
  std::vector<SampleMismatch> sample_mismatches;
  /// In evaluation passes, where some ranks have as many other samples in place of the reference's.
  std::vector<SampleMismatch> evaluation_mismatches;
  bool batch_is_split = false;
  bool inputs_unaligned = false;
  std::set<const TensorEvent*> padded;  ///< The ranks' inputs and outputs for a batch that the reference pads further.
  std::vector<report::Unchecked> unchecked;       ///< One item for each tensor that was not compared.
  std::vector<std::string> inconclusive_reasons;  ///< Each rules out a passing verdict.
  /// By iteration, a pass that was left out because it reads running statistics that are the ranks' own.
  std::map<int, const CallEvent*> own_evaluations;
  std::set<int> unmatched_iterations;  ///< Those with a pass of the ranks that could not be compared.

  /// Pairs in the phases `state` and `save`, in order. Their iteration is the one that they follow, or -1.
  std::vector<TensorPair> state;
  std::vector<SavedGap> saved_gaps;
  /// Sketched tensors that can be aligned only if they are stored whole: parameters and state, and modules' outputs.
  std::vector<RecordedTensor> unaligned;
  std::vector<RecordedTensor> unaligned_outputs;
  std::set<std::string> own_statistics;  ///< The buffers of layers that normalise by each rank's own batch.
  std::map<int, int> steps;              ///< The step of each iteration.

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

/// The passes that the first rank trains on in the first iteration.
std::int64_t count_first_passes(const Run& run);
/// Whether the reference has more of those than the ranks.
bool makes_more_passes(const Comparison& comparison);

/// Adds the initial values, gradients and updates.
void add_parameter_pairs(Comparison& comparison);

/// Adds the models' inputs and the modules' outputs.
void add_activation_pairs(Comparison& comparison);

/// Adds buffers, kept models, optimizer state and loss scales.
void add_state_pairs(Comparison& comparison);

/// Adds the tensors of the files that both runs saved.
void add_saved_pairs(Comparison& comparison);

/// The name of a tensor of state in reports, and the file or the untrained model that it belongs to, if any.
std::string state_name(const TensorEvent& event);
std::string owner_of_state(const TensorEvent& event);

/// Whether the event is a gradient as it was before clipping.
bool is_unclipped(const TensorEvent& event);

}  // namespace rankwise::check
