#pragma once

#include "check/trace/reader.hpp"
#include "report/report.hpp"

// Rules that the ranks of any correct program obey, with or without a reference.
//
// Most take `alone`, a run of the same program on one rank, or null. It need not have had the same data. What breaks a
// rule there too is the program's own way of training, and no fault of its distribution.
namespace rankwise::check {

/// The words of the findings that `check` and --watch share.
namespace rule_texts {
inline constexpr const char* kNoMultiple = "the gradient is no multiple of the sum of the ranks' own gradients";
inline constexpr const char* kAdviceOnSums =
    "look for clipping or scaling before the reduction, a backward pass that is not reduced or is reduced twice, and "
    "gradients that some ranks do not clear";
inline constexpr const char* kClippedApart = "its shards were clipped by different factors, as by each rank's own norm";
inline constexpr const char* kUnreduced = "each rank has only its own gradient, so a reduction is missing";
inline constexpr const char* kUncleared = "the gradient still holds that of the step before: it was not cleared";
}  // namespace rule_texts

struct RuleResults {
  std::vector<report::Finding> faults;
  std::vector<report::Finding> warnings;
  std::vector<report::Unchecked> unchecked;
  std::int64_t checked = 0;  ///< The tensors that were held against other ranks'.
};

// uninitialised.cpp

/// Parameters and buffers that nothing has written before the first model call.
void check_initialised(const Run& run, RuleResults& results);

// shared_inputs.cpp

/// Ranks that declare one tensor-parallel group must be given the same inputs.
void check_declared_inputs(const Run& run, RuleResults& results);

/// So must ranks that hold different shards and combine them into one output.
void check_combined_inputs(const Run& run, RuleResults& results);

// copies.cpp

/// Copies of a weight, of its gradient and of the learning rates agree, and no gradient is NaN or infinite.
void check_copies(const Run& run, const Run* alone, RuleResults& results);

// own_sums.cpp

/// The gradient that the optimizer sees is one multiple of the sum of the ranks' own gradients.
void check_own_sums(const Run& run, const Run* alone, RuleResults& results);

/// Warns if the first step's gradient is N or 1/N times what `repeated` computes: one process, on the first rank's
/// data in the place of every rank's.
void check_gradient_scale(const Run& run, const Run& repeated, RuleResults& results);

// shared_state.cpp

/// The buffers or kept parameters of data-parallel ranks that began equal and have drifted apart.
std::vector<report::Finding> find_unequal_state(const Run& run, Role role);

// The rest hold for one process too. `longest` is `run`, or a scouting run of the same program with more steps.

// recomputation.cpp

/// What activation checkpointing computes again equals what the forward pass computed.
void check_recomputation(const Run& run, RuleResults& results);

// uncleared.cpp

/// Warns of gradients that carry over into the next step.
void check_cleared(const Run& run, RuleResults& results);

// still_weights.cpp

/// Warns of weights that have gradients and keep their bits.
void check_weights_move(const Run& longest, const Run& run, RuleResults& results);

// still_copies.cpp

/// Warns of a copy of a trained model that keeps its first values, and is no teacher.
void check_copies_move(const Run& longest, const Run& run, RuleResults& results);
bool has_still_copy(const Run& longest, const Run& run);
/// The steps that a recording needs to compare the first change of each copy that changes.
int steps_to_see_copies_move(const Run& run);

// epoch_order.cpp

/// Warns if a shuffled epoch has the order of the last.
void check_epoch_order(const Run& run, RuleResults& results);

// data.cpp

/// Warns of samples that overlap, repeat, are missing or have other samples' labels.
void check_data(const Run& run, const Run* alone, RuleResults& results);

}  // namespace rankwise::check
