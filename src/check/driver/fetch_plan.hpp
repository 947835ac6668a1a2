#pragma once

#include "check/judge/verdict.hpp"

// Chooses the sketched tensors that are worth recording again whole.
namespace rankwise::check {

struct FetchPlan {
  std::vector<RecordedTensor> decisive;  ///< The first suspect, and what the verdict may depend on.
  std::vector<RecordedTensor> helpful;   ///< What the explanation has asked for besides.
};

/// Takes the runs' `wanted` lists, which must be those of `judgement` alone. The tensors fit `free_bytes`.
FetchPlan plan_fetch(const Comparison& comparison, const Judgement& judgement, std::uintmax_t free_bytes);

std::uintmax_t whole_bytes(const TensorEvent& event);

/// For RecordSettings::whole: the keys of those of `tensors` that belong to `run`, or of all if it is null. With
/// `in_every_step` they are globs that match the same tensor in any iteration.
std::vector<std::string> keys_of(const std::vector<RecordedTensor>& tensors, const Run* run,
                                 bool in_every_step = false);

/// Each of `keys` once, or a glob for each of their roles if they are too many to pass to a rank.
std::vector<std::string> shortened(const std::vector<std::string>& keys);

}  // namespace rankwise::check
