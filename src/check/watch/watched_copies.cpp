#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "check/rules/multiple.hpp"
#include "check/rules/ranks.hpp"
#include "check/watch/step_rules.hpp"

namespace rankwise::check {
namespace {

/// Samples of two gradients that are nearer than this differ only by rounding.
constexpr double kRounding = 1e-3;

// The ranks whose value is not the most usual. With no majority, any of them may be the wrong one.
template <typename Read>
std::vector<int> ranks_that_differ(const RankTensors& copies, const Read& read) {
  std::map<int, std::string> values;
  std::ranges::for_each(
      copies, [&](const auto& copy) { values[copy.first] = fmt::format("{}", read(copy.first, *copy.second)); });
  const std::vector<int> ranks = minority_of(values);
  return !ranks.empty() && 2 * ranks.size() >= copies.size() ? ranks_of(copies) : ranks;
}

std::uint64_t value_digest(int /*rank*/, const WatchedTensor& tensor) { return tensor.value.digest; }

std::uint64_t gradient_digest(int /*rank*/, const WatchedTensor& tensor) {
  return tensor.gradient.value_or(tensor::Checksum{}).digest;
}

bool has_gradient(const WatchedTensor& tensor) {
  return std::ranges::any_of(tensor.seen, [](float value) { return std::isnormal(value); });
}

bool differ_by_rounding(const RankTensors& copies) {
  const GradientSample& first = copies.begin()->second->seen;
  return std::ranges::all_of(copies | std::views::values, [&](const WatchedTensor* copy) {
    double error2 = copy->seen.size() == first.size() ? 0 : HUGE_VAL;
    double size2 = 0;
    for (size_t i = 0; i < std::min(first.size(), copy->seen.size()); ++i) {
      error2 += std::isnan(first[i]) ? 0 : std::pow(double{copy->seen[i]} - first[i], 2);
      size2 += std::isnan(first[i]) ? 0 : std::pow(double{first[i]}, 2);
    }
    return error2 <= kRounding * kRounding * size2;
  });
}

// Ranks that train apart, as in a sweep or in local SGD, may be equal for a time. Then all their gradients part.
bool share_some_gradient(const WatchedStep& step, const RankTensors& same) {
  const std::vector<WatchedTensor>& firsts = step.ranks.at(same.begin()->first).tensors;
  return std::ranges::any_of(std::views::iota(size_t{0}, firsts.size()), [&](size_t i) {
    return has_gradient(firsts[i]) && std::ranges::all_of(same | std::views::keys, [&](int rank) {
             const std::vector<WatchedTensor>& own = step.ranks.at(rank).tensors;
             return i < own.size() && gradient_digest(rank, own[i]) == gradient_digest(rank, firsts[i]);
           });
  });
}

}  // namespace

// Undeclared ranks have copies once they have had the same value and the same gradient, or else have changed alike.
std::vector<RankTensors> CopiesRule::sets_among(const RankTensors& tensors, Copies& copies) {
  const WatchedTensor& first = *tensors.begin()->second;
  std::map<std::string, RankTensors> alike;
  for (const auto& [rank, tensor] : tensors) {
    const bool is_declared = !first.group.empty();
    alike[is_declared ? tensor->place : fmt::format("{} {}", tensor->value.digest, gradient_digest(rank, *tensor))]
         [rank] = tensor;
  }
  const bool has_changed = copies.first_value.value_or(first.value.digest) != first.value.digest;
  copies.first_value = copies.first_value.value_or(first.value.digest);
  const bool is_known = !copies.sets.empty();
  copies.is_dropped |= !is_known && !first.is_trained && first.group.empty() && alike.size() > 1;
  for (const RankTensors& set : alike | std::views::values) {
    const bool is_proved =
        !first.group.empty() || (first.is_trained ? has_gradient(*set.begin()->second) : has_changed);
    if (!is_known && set.size() > 1 && is_proved && !copies.is_dropped) {
      copies.sets.push_back(ranks_of(set));
    }
  }
  std::vector<RankTensors> sets;
  for (const std::vector<int>& ranks : copies.sets) {
    RankTensors& set = sets.emplace_back();
    std::ranges::copy_if(tensors, std::inserter(set, set.end()),
                         [&](const auto& each) { return std::ranges::binary_search(ranks, each.first); });
  }
  std::erase_if(sets, [](const RankTensors& set) { return set.size() < 2; });
  return sets;
}

std::optional<CopiesRule::Suspicion> CopiesRule::find_cause(const WatchedStep& step, const RankTensors& same) {
  const WatchedTensor& first = *same.begin()->second;
  if (std::vector<int> ranks = ranks_that_differ(same, gradient_digest); !ranks.empty()) {
    const bool is_rounding = differ_by_rounding(same);
    const bool is_unreduced = !is_rounding && std::ranges::all_of(same | std::views::values,
                                                                  [](auto* copy) { return is_own_gradient(*copy); });
    const char* summary = is_rounding ? "the ranks' copies of its gradient differ slightly, so the weights drift apart"
                                      : "the ranks' copies of its gradient disagree";
    return Suspicion{
        finding_at(first, step.number, Phase::kBackward, is_unreduced ? Cause::kUnreduced : Cause::kReplicas,
                   is_unreduced ? rule_texts::kUnreduced : summary, is_unreduced ? ranks_of(same) : std::move(ranks)),
        !is_rounding &&
            (first.reduction == Reduction::kSum || (first.group.empty() && share_some_gradient(step, same)))};
  }
  const auto rates = [&](int rank, const WatchedTensor& /*tensor*/) { return step.ranks.at(rank).learning_rates; };
  if (std::vector<int> ranks = ranks_that_differ(same, rates); !ranks.empty()) {
    const int other = std::ranges::find_if(same, [&](const auto& copy) {
                        return fmt::format("{}", rates(copy.first, first)) != fmt::format("{}", rates(ranks[0], first));
                      })->first;
    report::Finding finding =
        finding_at({.name = "the learning rate"}, step.number, Phase::kState, Cause::kReplicas,
                   fmt::format("it is {} on rank {}, and {} on rank {}", fmt::join(rates(ranks[0], first), ", "),
                               ranks[0], fmt::join(rates(other, first), ", "), other),
                   ranks);
    finding.shape.reset();
    return Suspicion{finding, true};
  }
  for (size_t i = 0; i < first.state.size(); ++i) {
    const auto state = [&](int /*rank*/, const WatchedTensor& tensor) {
      return i < tensor.state.size() ? tensor.state[i].checksum.digest : 0;
    };
    if (std::vector<int> ranks = ranks_that_differ(same, state); !ranks.empty()) {
      report::Finding finding = finding_at(first, step.number, Phase::kState, Cause::kReplicas,
                                           "the ranks' copies of the optimizer's state disagree", std::move(ranks));
      finding.name += "." + first.state[i].name;
      return Suspicion{finding, true};
    }
  }
  return std::nullopt;
}

// Only weights that differ show that a difference in what they are computed from was not meant, as it is when each rank
// updates some of them for all.
std::optional<CopiesRule::Suspicion> CopiesRule::compare(const WatchedStep& step, const RankTensors& same,
                                                         Copies& copies, RuleResults& results) const {
  const WatchedTensor& first = *same.begin()->second;
  std::vector<int> ranks = ranks_that_differ(same, value_digest);
  if (ranks.empty()) {
    return std::nullopt;
  }
  copies.is_dropped = true;
  if (!first.is_trained) {
    return Suspicion{finding_at(first, step.number, Phase::kState, Cause::kReplicas,
                                "the ranks' copies were equal, and now disagree", std::move(ranks))};
  }
  if (step.number == 0) {
    return Suspicion{finding_at(first, 0, Phase::kInit, Cause::kReplicas,
                                "the ranks share its gradient, and start from different values", std::move(ranks))};
  }
  const bool follows_last = last_step_ == step.number - 1;
  if (copies.cause && copies.cause->finding.phase == Phase::kBackward && first.reduction == Reduction::kByHook) {
    results.unchecked.push_back(
        {"the copies of the weights", "a communication hook leaves each rank a gradient of its own"});
    return std::nullopt;
  }
  const bool is_shared = !first.group.empty() || share_some_gradient(step, same);
  if (copies.cause && follows_last) {
    return Suspicion{copies.cause->finding, copies.cause->is_certain && is_shared};
  }
  report::Finding finding = finding_at(first, step.number, Phase::kUpdate, Cause::kReplicas,
                                       "the ranks' copies of it disagree as this step begins", std::move(ranks));
  finding.details.push_back(
      {"evidence", follows_last ? "their gradients and learning rates were equal in the step before, so look at what "
                                  "else writes the weight, at the optimizer's state, and at the memory"
                                : "the steps before it are no longer in the logs, so the fault may be earlier"});
  return Suspicion{finding, (follows_last && is_shared) || first.reduction == Reduction::kSum};
}

// Experts and shards that are drawn from one seed begin equal too, but seldom make up a whole model.
void CopiesRule::find_independent_ranks(const WatchedStep& step, const std::vector<RankTensors>& tensors,
                                        RuleResults& results) {
  std::vector<report::Finding> found = std::exchange(unreduced_, {});
  for (const RankTensors& all : step.number > 1 ? std::vector<RankTensors>{} : tensors) {
    const WatchedTensor& first = *all.begin()->second;
    if (!first.is_trained || !has_gradient(first)) {
      continue;
    }
    if (!first.group.empty() || ranks_that_differ(all, gradient_digest).empty() ||
        ranks_that_differ(all, value_digest).empty() != (step.number == 0)) {
      unreduced_.clear();
      return;
    }
    unreduced_.push_back(
        finding_at(first, 0, Phase::kBackward, Cause::kUnreduced, rule_texts::kUnreduced, ranks_of(all)));
  }
  add_first(std::move(found), results.warnings);
  unreduced_.resize(step.number == 0 ? unreduced_.size() : 0);
}

void CopiesRule::apply(const WatchedStep& step, const std::vector<RankTensors>& tensors, RuleResults& results) {
  std::vector<report::Finding> faults;
  std::vector<report::Finding> warnings;
  for (const RankTensors& all : tensors) {
    Copies& copies = by_tensor_[id_of(*all.begin()->second)];
    std::optional<Suspicion> cause;
    for (const RankTensors& same : copies.is_dropped || (copies.sets.empty() && !step.is_complete)
                                       ? std::vector<RankTensors>{}
                                       : sets_among(all, copies)) {
      if (const std::optional<Suspicion> found = compare(step, same, copies, results)) {
        (found->is_certain ? faults : warnings).push_back(found->finding);
      }
      cause = cause || !same.begin()->second->is_trained ? cause : find_cause(step, same);
    }
    copies.cause = cause;
  }
  // The last parameter's gradient is usually the first to be complete.
  for (auto* found : {&faults, &warnings}) {
    std::ranges::reverse(*found);
    std::ranges::stable_sort(*found, {}, [](const report::Finding& each) { return std::pair(each.step, each.phase); });
  }
  add_first(std::move(faults), results.faults);
  add_first(std::move(warnings), results.warnings);
  find_independent_ranks(step, tensors, results);
  last_step_ = step.number;
}

}  // namespace rankwise::check
