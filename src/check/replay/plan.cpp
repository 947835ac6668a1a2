#include "check/replay/plan.hpp"

#include <algorithm>

#include "check/replay/batch_plan.hpp"

namespace rankwise::check {
namespace {

using DrawsBySite = std::map<std::string, std::vector<std::string>>;

DrawsBySite draws_of(const RankLog& log, bool in_passes) {
  DrawsBySite draws;
  for (const TensorEvent* event : log.with_role(Role::kDraw)) {
    if ((event->call >= 0) == in_passes) {
      draws[event->name].push_back(event->hash);
    }
  }
  return draws;
}

// Tokens that are sampled from one seed follow the model's output, so where they differ something else is wrong.
bool draws_differ(const Comparison& comparison, bool in_passes, bool has_one_seed) {
  const DrawsBySite expected = draws_of(comparison.reference->ranks.front(), in_passes);
  for (const RankLog& log : comparison.actual->ranks) {
    for (const auto& [site, hashes] : draws_of(log, in_passes)) {
      if (const auto own = expected.find(site);
          own != expected.end() && !(has_one_seed && site.find("multinomial") != site.npos)) {
        const auto [left, own_left] = std::ranges::mismatch(hashes, own->second);
        if (left != hashes.end() && own_left != own->second.end()) {
          return true;
        }
      }
    }
  }
  return false;
}

// The reference's passes for each of a rank's, in the first iteration.
int turns_of(const Comparison& comparison) {
  const std::int64_t own = count_first_passes(*comparison.reference);
  const std::int64_t theirs = count_first_passes(*comparison.actual);
  return theirs > 0 && own > theirs && own % theirs == 0 ? static_cast<int>(own / theirs) : 1;
}

// For each site that draws in every pass: the reference's turns, and the draws in one pass.
std::map<std::string, std::pair<int, int>> turns_by_site(const Comparison& comparison, int turns) {
  std::map<std::string, std::pair<int, int>> by_site;
  const RankLog& first = comparison.actual->ranks.front();
  DrawsBySite expected = draws_of(comparison.reference->ranks.front(), false);
  for (const auto& [site, hashes] : turns > 1 ? draws_of(first, false) : DrawsBySite{}) {
    if (expected[site].size() > hashes.size()) {
      by_site[site] = {turns, std::max(1, static_cast<int>(hashes.size() / first.trained_passes.size()))};
    }
  }
  return by_site;
}

}  // namespace

ReplayPlan plan_replay(const Comparison& comparison, const ReplayOptions& options) {
  const Run& actual = *comparison.actual;
  const bool is_one_group = std::ranges::max(actual.data_groups()) == 0;
  const SampleMismatch* mismatch = comparison.sample_mismatches.empty() ? nullptr : comparison.sample_mismatches.data();
  const int turns = turns_of(comparison);
  const LoaderSummary loaders = summarise_loaders(comparison, turns);
  // Ranks that all have the same samples, and fewer than one process, have failed to split the data.
  if ((comparison.layout.paired && !options.has_other_generator) || !loaders.is_partition ||
      (is_one_group && mismatch != nullptr && mismatch->missing > mismatch->extra)) {
    return {};
  }
  const bool has_other_data =
      mismatch != nullptr || comparison.inputs_unaligned || actual.ranks.front().with_role(Role::kInput).empty();
  const bool has_one_seed = is_one_group && !options.has_other_generator;
  const bool draws_between = draws_differ(comparison, false, has_one_seed);
  const bool draws_inside = draws_differ(comparison, true, has_one_seed);
  const bool normalises = std::ranges::count(actual.ranks.front().calls, true, &CallEvent::batch_statistics) > 0 &&
                          (!is_one_group || comparison.batch_is_split);
  // With as many samples as the reference, the ranks' batches are joined only to line other things up with them.
  const bool must_line_up =
      (has_other_data && (loaders.is_augmented || loaders.is_reordered || options.has_other_generator)) ||
      draws_between || loaders.is_padded || (turns > 1 && (loaders.is_ragged || draws_inside || normalises));
  const bool is_first_rank_only = options.takes != Takes::kAllRanks;
  const bool has_more_rows = loaders.has_more_rows && has_other_data;
  const bool joins = has_more_rows || (loaders.has_equal_rows && (must_line_up || is_first_rank_only));
  const bool has_more_samples = mismatch != nullptr && mismatch->extra > mismatch->missing;

  ReplayPlan plan{.normalises_apart = normalises, .enlarges_batches = has_more_rows};
  if (joins) {
    plan.replay[kReplayedBatches] = plan_batches(comparison, turns, options.takes);
    if (plan.replay[kReplayedBatches].is_null()) {
      return {.failure =
                  "each rank reads batches of its own, which do not divide evenly among the reference's ranks "
                  "and passes; choose a --reference-ranks that divides -n"};
    }
    plan.replay[kReplayedLengths] = plan_lengths(comparison, turns);
    plan.neutralised.emplace_back("each rank reads batches of its own, so the reference ran on them joined");
  }
  // A schedule may follow the epoch's length or the global batch. If those are the reference's, so must the rates be.
  if (has_more_rows || (has_more_samples && draws_between)) {
    for (const StepEvent& step : actual.ranks.front().steps) {
      plan.replay[kReplayedRates].push_back(step.learning_rates);
      plan.replay[kReplayedHyperparameters].push_back(step.hyperparameters);
    }
  }
  if (draws_between || draws_inside) {
    plan.neutralised.emplace_back("the reference took the ranks' random draws");
  }
  if (normalises) {
    plan.neutralised.emplace_back("the reference's BatchNorm normalised each rank's samples apart");
  }
  if (!plan.neutralised.empty()) {
    plan.replay[kReplayedDraws] = {{"trace", options.trace.string()},
                                   {"world", actual.world},
                                   {"turns", turns_by_site(comparison, turns)},
                                   {"reference_groups", comparison.reference->data_groups()},
                                   {"grows", has_more_samples && !joins && options.takes != Takes::kFirstRankAlone},
                                   {kGrowingDim, 0},
                                   {"first_rank_only", is_first_rank_only}};
  }
  return plan;
}

}  // namespace rankwise::check
