#include "check/judge/unequal_reference.hpp"

#include <fmt/format.h>

#include "base/integers.hpp"
#include "check/align/data_ranges.hpp"
#include "check/align/tuning.hpp"
#include "check/trace/facts.hpp"
#include "tensor/diagnose/aligned_values.hpp"

namespace rankwise::check {
namespace {

using Reason = std::optional<std::string>;

// The first call with `trait` that began before `pair` was computed in its iteration, and whose output is not right.
// A right output shows that the trait has made no difference.
const CallEvent* wrong_call_before(const TensorPair& pair, const JudgedPairs& iteration, bool CallEvent::* trait) {
  for (const CallEvent& call : pair.log->calls) {
    // Calls are numbered as they begin, and logged as they return.
    const bool is_earlier = pair.call == nullptr || call.id <= pair.call->id || &call <= pair.call;
    const auto is_right_output = [&](const JudgedPair* judged) {
      return judged->pair->call == &call && judged->pair->phase == Phase::kForward &&
             (!judged->is_wrong() || judged->is_partial);
    };
    if (call.iteration == pair.iteration && is_earlier && call.*trait &&
        std::ranges::none_of(iteration, is_right_output)) {
      return &call;
    }
  }
  return nullptr;
}

std::string describe_module(const CallEvent& call) {
  return call.name.empty() ? call.type : fmt::format("{} ({})", call.name, call.type);
}

Reason reason_for_random_data(const Run& run) {
  if (!run.fact(facts::kDrawsData) || !run.seeds_differ()) {
    return std::nullopt;
  }
  return "each rank draws random data from a seed of its own, so no one process sees the same; draw for the global "
         "batch from a generator that is seeded alike on every rank, and give each rank its part";
}

std::vector<std::string> generator_states(const RankLog& log, int iteration) {
  std::vector<std::string> states;
  for (const TensorEvent* event : log.other_draws()) {
    if (event->iteration <= iteration) {
      states.push_back(event->hash);
    }
  }
  return states;
}

// Draws up to `iteration` that the reference has not been given. They explain nothing if one of `wrong_ranks` has made
// the same as the reference.
Reason reason_for_own_draws(const Comparison& comparison, int iteration, const std::set<int>& wrong_ranks = {}) {
  if (const auto first = comparison.reference->fact(facts::kOwnDraws);
      first && base::leading_integer(*first) <= iteration) {
    const std::string site = first->substr(first->find(' ') + 1);
    if (makes_more_passes(comparison)) {
      return fmt::format(
          "one process makes more passes in a step than a rank, and its draws at {} do not line up with the ranks'; "
          "take the whole batch in one pass for one check",
          site);
    }
    return fmt::format(
        "each rank draws for its batch as a whole at {}, so no one batch is their equal; draw for each sample, or "
        "switch that off for one check",
        site);
  }
  const std::vector<std::string> expected = generator_states(comparison.reference->ranks.front(), iteration);
  const auto differs = [&](const RankLog& log) { return generator_states(log, iteration) != expected; };
  if (std::ranges::any_of(comparison.actual->ranks, differs) &&
      std::ranges::all_of(wrong_ranks, [&](int rank) { return differs(*comparison.actual->rank(rank)); })) {
    return "the ranks draw other numbers from NumPy or `random` than one process does, and only PyTorch's draws can be "
           "replayed; if they are for augmentation, draw with PyTorch for each sample, or switch it off for one check";
  }
  return std::nullopt;
}

// Other random numbers do not scale a gradient.
Reason reason_for_own_draws(const Comparison& comparison, const JudgedPair& first) {
  const TensorPair& pair = *first.pair;
  if (pair.phase == Phase::kBackward && tensor::numel_of(pair.reference.shape) > 1 &&
      tensor::find_factor(pair.total, first.limit.whole)) {
    return std::nullopt;
  }
  const std::set<int> wrong_ranks = pair.phase == Phase::kForward ? first.ranks_over_limit() : std::set<int>{};
  return reason_for_own_draws(comparison, pair.iteration, wrong_ranks);
}

// An average or a teacher that takes a trained model's buffers has those of its own rank, and the reference has the
// first rank's. Returns a call, up to `first`, that is much further off on other ranks for that reason.
const CallEvent* call_with_own_statistics(const Comparison& comparison, const TensorPair& first,
                                          const JudgedPairs& iteration) {
  for (auto judged = iteration.begin(); judged != iteration.end() && (*judged)->pair <= &first; ++judged) {
    const TensorPair& pair = *(*judged)->pair;
    const auto is_earlier_training = [&](const CallEvent& call) {
      return call.batch_statistics && call.id < pair.call->id;
    };
    if (pair.phase != Phase::kForward || pair.call->batch_statistics ||
        pair.call->type.find("BatchNorm") == std::string::npos || !comparison.batch_is_split ||
        std::ranges::none_of(pair.log->calls, is_earlier_training)) {
      continue;
    }
    const tensor::Distance& on_first_rank = pair.shards.front().distance;
    if (pair.total.error2 >
            std::pow(tuning::kProofRatio, 2) * on_first_rank.error2 * static_cast<double>(pair.shards.size()) &&
        pair.relative_error(pair.total) > tuning::kSlightError) {
      return pair.call;
    }
  }
  return nullptr;
}

// Ranks may exchange samples inside the model, so that BatchNorm sees other groups, as MoCo's do.
bool exchanges_samples_for_statistics(const TensorPair& pair) {
  const auto is_later_in_pass = [&](const CallEvent& call) {
    return call.batch_statistics && call.pass == pair.call->pass && call.id >= pair.call->id;
  };
  if (pair.phase != Phase::kForward || pair.is_top_level || std::ranges::none_of(pair.log->calls, is_later_in_pass) ||
      !pair.want_whole()) {
    return false;
  }
  return std::ranges::all_of(pair.shards, [&](const Shard& shard) {
    const auto found = locate_samples(shard.value.open(), pair.reference.open());
    return found && found->dim == 0;
  });
}

bool draws_after_loading(const Run& run) { return !run.ranks.front().batches.empty() && may_draw_data(run); }

// A rank whose result is right proves that the batches were joined as they should be.
Reason reason_in_joining(const Comparison& comparison, const JudgedPair& first, bool may_mix) {
  const TensorPair& pair = *first.pair;
  const auto is_right_or_padded = [&](const Shard& shard) {
    return first.limit.ratio(shard.distance) <= 1 || comparison.padded.contains(shard.value.terms.front().event);
  };
  if (std::ranges::all_of(pair.shards, is_right_or_padded) && !comparison.padded.empty()) {
    return fmt::format(
        "the {} of {} depends on how far its batch is padded, and each rank pads to its own length; pad to one fixed "
        "length, or mask the padding",
        noun_of(pair.phase), pair.display_name());
  }
  // If the first dimension is time, the first rank's result is right all the same.
  const auto is_right_later_rank = [&](const Shard& shard) {
    return first.limit.ratio(shard.distance) <= 1 && shard.ranks[0] != comparison.actual->ranks.front().rank;
  };
  if (comparison.reference->fact(facts::kGuessedJoin) && std::ranges::none_of(pair.shards, is_right_later_rank)) {
    return "nothing says which dimension of the ranks' data has the samples, and the model computes something else on "
           "it joined; read it from a DataLoader, or divide the batch size by the world size";
  }
  return may_mix && pair.phase == Phase::kInput && !is_right_on_some_rank(first) &&
                 comparison.reference->fact(facts::kJoined)
             ? Reason(kMixesSamples)
             : std::nullopt;
}

}  // namespace

bool may_draw_data(const Run& run) { return run.fact(facts::kDrawsData) || !run.ranks.front().other_draws().empty(); }

bool has_own_draws(const Comparison& comparison, int iteration) {
  return reason_for_own_draws(comparison, iteration).has_value();
}

bool is_right_on_some_rank(const JudgedPair& judged) {
  return std::ranges::any_of(judged.pair->shards,
                             [&](const Shard& shard) { return judged.limit.ratio(shard.distance) <= 1; });
}

Reason reason_for_samples(const Comparison& comparison, const SampleMismatch& mismatch, bool may_mix) {
  const Run& actual = *comparison.actual;
  const std::int64_t seen = mismatch.reference_samples - mismatch.missing + mismatch.extra;
  const bool is_joined = may_mix && comparison.reference->fact(facts::kJoined);
  if (seen > mismatch.reference_samples) {
    return fmt::format(
        "at step {} the ranks see {} samples between them and the reference sees {}, and their batches could not "
        "be joined; {}read them from a DataLoader, or make one global batch that does not depend on the world size and "
        "give each rank its part",
        comparison.step_of(mismatch.iteration), seen, mismatch.reference_samples,
        actual.ranks.front().batches.empty() ? kExpectedOfRollouts : "");
  }
  const bool all_repeat = actual.ranks.size() > 1 && actual.count_data_groups() == 1;
  if (comparison.reference->fact(facts::kGuessedJoin) && !all_repeat) {
    return "each rank takes its own part of the numbers that it draws, so they cannot be joined; draw for the global "
           "batch from a generator that is seeded alike on every rank, and give each rank its part";
  }
  if (mismatch.extra == 0 && comparison.inputs_unaligned && comparison.reference->fact(facts::kJoined)) {
    return "each rank pads to its own length, and the program then changes the padding, so its samples cannot be found "
           "in the joined batch; pad to one fixed length";
  }
  if (mismatch.extra == 0 || comparison.layout.paired) {
    return mismatch.extra > 0 ? reason_for_random_data(actual) : std::nullopt;
  }
  if (const Reason reason = all_repeat ? std::nullopt : reason_for_own_draws(comparison, mismatch.iteration)) {
    return reason;
  }
  const bool is_on_every_rank = mismatch.ranks_with_extra.size() == actual.ranks.size();
  if (!all_repeat && ((is_joined && is_on_every_rank) || draws_after_loading(actual))) {
    return kMixesSamples;
  }
  if (const Reason reason = reason_for_random_data(actual)) {
    return reason;
  }
  if (mismatch.iteration == 0 && actual.ranks.front().batches.empty() && reads_own_ranges(comparison)) {
    return "each rank reads its own range of the data, and only a DataLoader's batches can be joined; pass them "
           "through one, as an IterableDataset with batch_size=None";
  }
  return std::nullopt;
}

Reason reason_for_difference(const Comparison& comparison, const JudgedPair& first, const JudgedPairs& iteration,
                             bool may_mix) {
  const TensorPair& pair = *first.pair;
  if (pair.phase == Phase::kInit || pair.phase == Phase::kUpdate || comparison.layout.paired) {
    return std::nullopt;
  }
  Reason reason = reason_for_own_draws(comparison, first);
  if (!reason && pair.phase != Phase::kBackward) {
    reason = reason_in_joining(comparison, first, may_mix);
  }
  if (reason || pair.phase == Phase::kInput) {
    return reason ? reason : reason_for_random_data(*comparison.actual);
  }
  if (const CallEvent* call = wrong_call_before(pair, iteration, &CallEvent::batch_statistics);
      call != nullptr && comparison.batch_is_split) {
    return describe_module(*call) +
           (call->type.starts_with("Float8")
                ? " takes its FP8 scales from each rank's own batch; leave FP8 off for one check"
                : " normalises by the statistics of each rank's own batch, and the reference did not; put the "
                  "BatchNorm layers in eval mode for one check");
  }
  if (comparison.batch_is_split && exchanges_samples_for_statistics(pair)) {
    return fmt::format(
        "the ranks exchange samples before {}, so BatchNorm's groups after it are not known; use "
        "SyncBatchNorm or GroupNorm for one check",
        pair.display_name());
  }
  // An evaluation that was left out may have been a teacher's.
  const auto left_out = comparison.own_evaluations.find(pair.iteration);
  if (const CallEvent* call = left_out != comparison.own_evaluations.end()
                                  ? left_out->second
                                  : call_with_own_statistics(comparison, pair, iteration)) {
    return fmt::format("{} reads running statistics that are each rank's own; use SyncBatchNorm for one check",
                       describe_module(*call));
  }
  if (const CallEvent* call = wrong_call_before(pair, iteration, &CallEvent::random)) {
    return fmt::format(
        "{} draws random numbers in its forward pass that depend on how the work is split, and the reference was not "
        "given them; switch that off for one check{}",
        describe_module(*call),
        comparison.actual->fact(facts::kKeptDropout) ? " (leave out --keep-dropout if it is dropout)" : "");
  }
  return std::nullopt;
}

}  // namespace rankwise::check
