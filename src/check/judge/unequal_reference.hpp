#pragma once

#include "check/judge/judged_pair.hpp"

// Why the reference is no equal of the ranks, so that a correct program would differ from it too. Each text says what
// would give a reference.
namespace rankwise::check {

/// Precedes the advice on data that comes from no loader.
inline constexpr const char* kExpectedOfRollouts = "that is expected if each rank collects rollouts; otherwise ";

/// Whether the program draws with PyTorch between its passes, or at all with NumPy or `random`.
bool may_draw_data(const Run& run);

inline constexpr const char* kMixesSamples =
    "the program changes each rank's batch as a whole before the model sees it, as mixup does, so no one batch is "
    "their equal; switch that off for one check";

// In the next two, `may_mix` allows that reason for inputs that differ on every rank although their batches were
// joined.

/// Why a correct program would have these other samples too, if it would.
std::optional<std::string> reason_for_samples(const Comparison& comparison, const SampleMismatch& mismatch,
                                              bool may_mix);

/// Why a correct program would differ in `first` too, if it would. It is the first wrong tensor of `iteration`.
std::optional<std::string> reason_for_difference(const Comparison& comparison, const JudgedPair& first,
                                                 const JudgedPairs& iteration, bool may_mix);

/// Whether some rank's part of a wrong tensor is right.
bool is_right_on_some_rank(const JudgedPair& judged);

/// Whether the ranks have made draws, up to `iteration`, that the reference was not given.
bool has_own_draws(const Comparison& comparison, int iteration);

}  // namespace rankwise::check
