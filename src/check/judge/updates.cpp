#include "check/judge/updates.hpp"

#include <algorithm>

#include "check/align/tuning.hpp"
#include "check/trace/facts.hpp"
#include "tensor/diagnose/aligned_values.hpp"

namespace rankwise::check {
namespace {

double largest_step(const TensorPair& update) {
  const tensor::Tensor after = update.reference.open();
  const tensor::Tensor before = update.previous.value_or(update.reference).open();
  double largest = 0;
  for (std::int64_t i = 0; i < std::min(after.numel(), before.numel()); ++i) {
    largest = std::max(largest, std::abs(after.at(i) - before.at(i)));
  }
  return largest;
}

// Sketches of a shard that shares its rows and its columns show only the change of the whole.
bool has_really_changed(const TensorPair& update, const Shard& shard) {
  std::optional<tensor::Distance> change = update.reference_change(shard);
  change = change ? change
                  : distance_between(update.reference.values(), update.previous.value_or(update.reference).values());
  return change && tuning::is_real_change(*change, update.reference.dtype());
}

std::map<int, int> trained_passes_by_iteration(const RankLog& log) {
  std::map<int, int> passes;
  for (const CallEvent& call : log.calls) {
    if (call.parent < 0 && log.trained_passes.contains(call.pass)) {
      ++passes[call.iteration];
    }
  }
  return passes;
}

// The first iteration in which `log` made more backward passes than `leader`, if they made as many in each before it.
std::optional<int> first_longer_iteration(const RankLog& log, const RankLog& leader) {
  const std::map<int, int> own = trained_passes_by_iteration(log);
  const std::map<int, int> usual = trained_passes_by_iteration(leader);
  const auto [longer, shorter] = std::ranges::mismatch(own, usual);
  const bool is_longer = longer != own.end() && shorter != usual.end() && longer->first == shorter->first &&
                         longer->second > shorter->second;
  // A rank that makes more passes in every step only accumulates over more batches.
  const auto is_usual = [&](const auto& iteration) { return is_longer && iteration.second == shorter->second; };
  return std::ranges::any_of(own, is_usual) ? std::optional(longer->first) : std::nullopt;
}

}  // namespace

std::optional<double> error_without_sign_flips(const Comparison& comparison, const TensorPair& update) {
  const std::int64_t size = tensor::numel_of(update.reference.shape);
  std::vector<const TensorPair*> history;
  TensorSum needed{.terms = update.terms()};
  for (const TensorPair& other : comparison.pairs) {
    if (other.iteration <= update.iteration && other.iteration >= update.iteration - tuning::kMaxSteps &&
        other.log == update.log && other.model == update.model && other.name == update.name && !other.unclipped &&
        tensor::numel_of(other.reference.shape) == size &&
        (other.phase == Phase::kBackward || other.phase == Phase::kUpdate)) {
      history.push_back(&other);
      std::ranges::copy(other.phase == Phase::kBackward ? other.terms() : other.reference.terms,
                        std::back_inserter(needed.terms));
      std::ranges::copy(other.previous.value_or(TensorSum{}).terms, std::back_inserter(needed.terms));
    }
  }
  if (!needed.want_whole()) {
    return std::nullopt;
  }
  std::vector<bool> is_uncertain(size);
  double largest_flip = 0;
  for (const TensorPair* earlier : history) {
    const TensorPair& other = *earlier;
    largest_flip += other.phase == Phase::kUpdate ? tuning::kStepsApart * largest_step(other) : 0;
    const auto mark = [&](std::int64_t index, double actual, double reference) {
      is_uncertain[index] =
          is_uncertain[index] || std::abs(actual - reference) > tuning::kUncertainGradient * std::abs(reference);
    };
    for (auto shard = other.shards.begin(); other.phase == Phase::kBackward && shard != other.shards.end(); ++shard) {
      tensor::for_each_element(shard->value.open(), other.reference.open(), shard->spans, mark);
    }
  }
  double error2 = 0;
  for (const auto& copies : update.copies()) {
    double worst2 = 0;
    for (const Shard* shard : copies) {
      double own2 = 0;
      tensor::for_each_element(shard->value.open(), update.reference.open(), shard->spans,
                               [&](std::int64_t index, double actual, double reference) {
                                 const double error = std::abs(actual - reference);
                                 own2 += is_uncertain[index] && error <= largest_flip ? 0 : error * error;
                               });
      worst2 = std::max(worst2, own2);
    }
    error2 += worst2;
  }
  return std::sqrt(error2);
}

std::vector<int> ranks_that_missed_update(const Comparison& comparison, const TensorPair& update) {
  if (update.total.same_bits || !update.previous || std::ranges::none_of(update.shards, &Shard::unchanged)) {
    return {};
  }
  bool had_equal_inputs = true;
  bool has_certain_gradient = true;
  for (const TensorPair& other : comparison.pairs) {
    if (&other < &update && other.call == nullptr && other.model == update.model && other.name == update.name) {
      had_equal_inputs &= other.copies().size() == other.shards.size();
      has_certain_gradient &= other.phase != Phase::kBackward ||
                              other.relative(std::sqrt(other.total.error2)) <= tuning::kUncertainGradient;
    }
  }
  const tensor::DType dtype = update.reference.dtype();
  std::set<int> ranks;
  for (const auto& copies : update.copies()) {
    for (const Shard* shard : copies) {
      if (!shard->unchanged || shard->distance.error2 == 0) {
        continue;
      }
      const bool copy_moved = std::ranges::any_of(
          copies, [&](const Shard* copy) { return !copy->unchanged && copy->value.dtype() == shard->value.dtype(); });
      const bool reference_moved = update.previous->shape == update.reference.shape && shard->value.dtype() == dtype &&
                                   has_really_changed(update, *shard);
      if ((copy_moved && had_equal_inputs) || (reference_moved && has_certain_gradient)) {
        ranks.insert(shard->ranks.begin(), shard->ranks.end());
      }
    }
  }
  return {ranks.begin(), ranks.end()};
}

std::optional<SkippedStep> find_skipped_step(const Run& run) {
  const auto iterations_of = [](const RankLog& log) { return count_steps(log).iterations; };
  const RankLog& leader = *std::ranges::max_element(run.ranks, {}, iterations_of);
  std::map<int, std::vector<int>> skipping_ranks;
  for (const RankLog& log : run.ranks) {
    const bool is_behind = iterations_of(log) < iterations_of(leader);
    if (const std::optional<int> iteration = is_behind ? first_longer_iteration(log, leader) : std::nullopt) {
      skipping_ranks[*iteration].push_back(log.rank);
    }
  }
  if (skipping_ranks.empty()) {
    return std::nullopt;
  }
  const auto& [iteration, ranks] = *skipping_ranks.begin();
  const auto step = std::ranges::find(leader.steps, iteration, &StepEvent::iteration);
  const std::vector<TensorEvent>& tensors = run.rank(ranks.front())->tensors;
  const auto weight =
      std::ranges::find_if(tensors, [](const TensorEvent& e) { return e.role == Role::kUpdated && e.held; });
  if (step == leader.steps.end() || step->kind != step_kinds::kOptimizer) {
    return std::nullopt;
  }
  return SkippedStep{.step = step->step,
                     .ranks = ranks,
                     .leader = leader.rank,
                     .weight = weight == tensors.end() ? nullptr : &*weight};
}

bool may_be_sign_flips(const Comparison& comparison, const TensorPair& update) {
  double gradient_error = 0;
  double change = 0;
  for (const TensorPair& other : comparison.pairs) {
    if (other.iteration > update.iteration || other.log != update.log || other.model != update.model ||
        other.name != update.name) {
      continue;
    }
    if (other.phase == Phase::kBackward) {
      gradient_error = std::max(gradient_error, other.relative_error(other.total));
    } else if (other.phase == Phase::kUpdate && other.previous) {
      const auto step = distance_between(other.reference.values(), other.previous->values());
      change = (other.is_restarted ? 0 : change) + std::sqrt(step.value_or(tensor::Distance{}).error2);
    }
  }
  return std::sqrt(update.total.error2) <=
         change * std::min(tuning::kOppositeSteps, tuning::kSignFlipGrowth * std::sqrt(gradient_error));
}

}  // namespace rankwise::check
