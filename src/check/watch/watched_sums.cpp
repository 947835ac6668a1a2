#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <ranges>
#include <set>

#include "check/rules/multiple.hpp"
#include "check/watch/step_rules.hpp"

namespace rankwise::check {
namespace {

using Elements = std::vector<double>;

// Wider than a check's limits, because a long job meets the far tails of rounding. Faults give 0.3 and more.
constexpr double kLimit = 0.05;
constexpr double kLimitIn16Bits = 0.15;
/// Below this, float16 loses digits.
constexpr double kLeastNormalHalf = 1e-3;

// What `holders` have of the sample between them. The other elements are NaN.
Elements joined(const RankTensors& holders, GradientSample WatchedTensor::* sample) {
  Elements elements;
  for (const WatchedTensor* holder : holders | std::views::values) {
    const GradientSample& part = holder->*sample;
    elements.resize(std::max(elements.size(), part.size()), NAN);
    for (size_t i = 0; i < part.size(); ++i) {
      elements[i] = std::isnan(elements[i]) ? part[i] : elements[i];
    }
  }
  return elements;
}

// The mean of the ranks' gradients as their last backward pass found them.
Elements mean_before(const RankTensors& holders, size_t size) {
  Elements sums(size);
  Elements counts(size);
  for (const WatchedTensor* holder : holders | std::views::values) {
    for (size_t i = 0; holder->before.size() == size && i < size; ++i) {
      sums[i] += std::isnan(holder->before[i]) ? 0 : holder->before[i];
      counts[i] += std::isnan(holder->before[i]) ? 0 : 1;
    }
  }
  std::ranges::transform(sums, counts, sums.begin(),
                         [](double sum, double count) { return sum / std::max(count, 1.0); });
  return sums;
}

// `values` less the multiple of `known` that is nearest to them where `seen` is a number.
Elements without(const Elements& known, const Elements& seen, Elements values) {
  if (known.empty()) {
    return values;
  }
  std::ranges::transform(values, seen, values.begin(),
                         [](double value, double held) { return std::isnan(held) ? held : value; });
  const double factor = fit_multiple(values, known, 0).factor;
  std::ranges::transform(values, known, values.begin(),
                         [&](double value, double part) { return value - (factor * part); });
  return values;
}

// The least residual, over the sums of the last few passes: the program may have cleared the gradient after any. Any
// multiple of `known` is allowed besides.
double residual_of(const Elements& seen, const RankTensors& ranks, const Elements& known) {
  std::map<int, std::vector<const GradientSample*>> passes;
  for (const WatchedTensor* rank : ranks | std::views::values) {
    std::ranges::for_each(rank->own, [&](const OwnPass& pass) { passes[pass.age].push_back(&pass.sample); });
  }
  double least = HUGE_VAL;
  Elements sum(seen.size());
  // Rounding follows the size of every term.
  double parts2 = std::inner_product(known.begin(), known.end(), known.begin(), 0.0);
  for (const auto& samples : passes | std::views::values) {
    for (const GradientSample* sample : samples) {
      for (size_t i = 0; sample->size() == seen.size() && i < seen.size(); ++i) {
        sum[i] += (*sample)[i];
        parts2 += std::isnan(seen[i]) ? 0 : std::pow(double{(*sample)[i]}, 2);
      }
    }
    // A pass that overflowed has been skipped, and another rule is about those that were not.
    if (!std::isfinite(parts2)) {
      return 0;
    }
    least = std::min(least, fit_multiple(without(known, seen, seen), without(known, seen, sum), parts2).residual);
  }
  return seen.empty() ? HUGE_VAL : least;
}

// Clipping by value gives several elements the largest size.
Elements without_clamped(Elements seen) {
  double largest = 0;
  std::ranges::for_each(
      seen, [&](double value) { largest = std::isnan(value) ? largest : std::max(largest, std::abs(value)); });
  std::ranges::replace_if(seen, [&](double value) { return std::abs(value) == largest; }, NAN);
  return seen;
}

/// Ranks that share one gradient, whole or in shards.
class SharedGradient {
 public:
  SharedGradient(RankTensors holders, const RankTensors& everyone)
      : holders_(std::move(holders)), everyone_(everyone) {}

  [[nodiscard]] const RankTensors& holders() const { return holders_; }
  [[nodiscard]] const WatchedTensor& first() const { return *holders_.begin()->second; }
  [[nodiscard]] Elements seen() const { return joined(holders_, &WatchedTensor::seen); }
  [[nodiscard]] Elements reduced() const { return joined(holders_, &WatchedTensor::reduced); }

  [[nodiscard]] bool can_be_judged() const {
    const auto is_large = [](float value) { return std::abs(value) > kLeastNormalHalf; };
    const auto has_own = [&](const WatchedTensor* rank) {
      return !rank->own.empty() &&
             (rank->own_dtype != tensor::DType::kF16 || std::ranges::any_of(rank->own.back().sample, is_large));
    };
    const auto is_finite = [](const WatchedTensor* rank) {
      return rank->gradient.value_or(tensor::Checksum{}).worst == tensor::Finiteness::kFinite;
    };
    return !seen().empty() && std::ranges::any_of(holders_ | std::views::values, has_own) &&
           std::ranges::all_of(holders_ | std::views::values, is_finite);
  }

  // A wrapper's group may be one of several that the program adds up itself.
  [[nodiscard]] double residual(const Elements& gradient, const Elements& known = {}) const {
    const double own = residual_of(gradient, holders_, known);
    return own <= limit() || everyone_.size() == holders_.size()
               ? own
               : std::min(own, residual_of(gradient, everyone_, known));
  }
  [[nodiscard]] bool last_pass_fits(const Elements& gradient) const {
    return residual(gradient, mean_before(holders_, gradient.size())) <= limit();
  }
  [[nodiscard]] bool fits(const Elements& gradient) const { return residual(gradient) <= limit(); }

  // Whether each shard alone is a multiple of the sum.
  [[nodiscard]] bool fits_by_shard() const {
    return std::ranges::all_of(holders_, [&](const auto& holder) {
      return holder.second->seen.empty() || fits(joined({holder}, &WatchedTensor::seen));
    });
  }

  [[nodiscard]] std::vector<int> ranks_without_own() const {
    std::vector<int> ranks;
    for (const auto& [rank, holder] : holders_) {
      if (holder->own.empty()) {
        ranks.push_back(rank);
      }
    }
    return ranks;
  }

 private:
  [[nodiscard]] double limit() const {
    const auto is_narrow = [](const WatchedTensor* rank) { return tensor::size_of(rank->own_dtype) <= 2; };
    return std::ranges::any_of(holders_ | std::views::values, is_narrow) ? kLimitIn16Bits : kLimit;
  }

  RankTensors holders_;
  const RankTensors& everyone_;
};

// Copies that disagree are left to the rule on copies.
std::vector<RankTensors> sharing_sets(const RankTensors& all) {
  const WatchedTensor& first = *all.begin()->second;
  std::map<std::string, std::set<std::uint64_t>> by_place;
  std::map<std::uint64_t, RankTensors> by_gradient;
  for (const auto& [rank, tensor] : all) {
    if (tensor->gradient) {
      by_place[tensor->place].insert(tensor->gradient->digest);
      by_gradient[tensor->gradient->digest][rank] = tensor;
    }
  }
  std::vector<RankTensors> sets;
  if (first.group.empty()) {
    std::ranges::copy_if(by_gradient | std::views::values, std::back_inserter(sets), [&](const RankTensors& set) {
      return set.size() > 1 && std::ranges::all_of(all, [&](const auto& other) {
               return set.contains(other.first) || other.second->value.digest != set.begin()->second->value.digest;
             });
    });
  } else if (std::ssize(all) == first.group_size && first.reduction == Reduction::kSum &&
             std::ranges::all_of(by_place, [](const auto& place) { return place.second.size() == 1; })) {
    sets.push_back(all);
  }
  return sets;
}

report::Finding describe_broken(const SharedGradient& gradient, std::int64_t step) {
  report::Finding finding = finding_at(gradient.first(), step, Phase::kBackward, Cause::kValues,
                                       rule_texts::kNoMultiple, ranks_of(gradient.holders()));
  finding.error = gradient.residual(gradient.seen());
  const std::vector<int> idle = gradient.ranks_without_own();
  if (!idle.empty() && !gradient.first().place.empty()) {
    finding.details.push_back(
        {"evidence",
         fmt::format("{} computed no gradient for it in this step, so the ranks reduced different parameters together",
                     report::describe_ranks(idle))});
    finding.details.push_back(
        {"advice",
         "every rank must use the same parameters of one fully_shard group; give each branch a group, "
         "use all in every step, or call set_reduce_scatter_unused_params(True)"});
  } else {
    finding.details.push_back({"advice", rule_texts::kAdviceOnSums});
  }
  return finding;
}

}  // namespace

bool is_own_gradient(const WatchedTensor& tensor) {
  const RankTensors alone{{0, &tensor}};
  const SharedGradient gradient(alone, alone);
  return tensor.own.empty() ? !tensor.gradient : gradient.fits(gradient.seen());
}

void OwnSumsRule::apply(const WatchedStep& step, const std::vector<RankTensors>& tensors, RuleResults& results) {
  std::unordered_map<std::string, RankTensors> by_name;
  std::ranges::for_each(
      tensors, [&](const RankTensors& all) { by_name[all.begin()->second->name].insert(all.begin(), all.end()); });
  std::vector<report::Finding> faults;
  std::map<Cause, std::vector<report::Finding>> warnings;
  std::unordered_map<std::string, Elements> seen_now;
  for (const RankTensors& all : tensors | std::views::reverse) {
    for (RankTensors& holders : step.is_complete ? sharing_sets(all) : std::vector<RankTensors>{}) {
      const SharedGradient gradient(std::move(holders), by_name[all.begin()->second->name]);
      const std::string id = fmt::format("{} {}", id_of(gradient.first()), gradient.holders().begin()->first);
      const Elements& seen = seen_now[id] = gradient.seen();
      if (!gradient.can_be_judged()) {
        continue;
      }
      has_checked_ = true;
      if (gradient.fits(seen) || gradient.fits(without_clamped(seen))) {
        continue;
      }
      const auto warn = [&](Cause cause, const char* summary) {
        warnings[cause].push_back(
            finding_at(gradient.first(), step.number, Phase::kBackward, cause, summary, ranks_of(gradient.holders())));
      };
      // The program may do what it likes with a gradient that the backward pass has left right.
      Elements reduced = gradient.first().group.empty() ? seen : gradient.reduced();
      if (!gradient.first().group.empty() && gradient.fits(reduced)) {
        if (gradient.fits_by_shard() && std::ranges::count_if(seen, [](double value) { return std::isnormal(value); }) >
                                            4 * std::ssize(gradient.holders())) {
          warn(Cause::kScale, rule_texts::kClippedApart);
        }
        continue;
      }
      const bool last_pass_fits = gradient.last_pass_fits(reduced);
      // With no record of the step before, a gradient that was not cleared cannot be told from a wrong one.
      const auto last = last_seen_.find(id);
      if (step.number > 0 && last_step_ != step.number - 1) {
        continue;
      }
      if (!(is_changed_between_passes_ && last_pass_fits) && last != last_seen_.end() &&
          last->second.size() == reduced.size()) {
        std::ranges::transform(reduced, last->second, reduced.begin(), std::minus<>());
        if (gradient.fits(reduced)) {
          warn(Cause::kUncleared, rule_texts::kUncleared);
          has_uncleared_ = true;
          continue;
        }
      }
      // A sum that keeps growing rounds away what a step adds to it.
      if (!has_uncleared_ && last_pass_fits) {
        is_changed_between_passes_ = true;
        warn(Cause::kValues,
             "only what the step's last backward pass added to its gradient is the ranks' own sum; the "
             "program changes it between passes, as clipping after each does, or an earlier one was reduced wrongly");
      } else if (!has_uncleared_) {
        (gradient.first().group.empty() ? warnings[Cause::kValues] : faults)
            .push_back(describe_broken(gradient, step.number));
      }
    }
  }
  last_seen_ = std::move(seen_now);
  last_step_ = step.is_complete ? std::optional(step.number) : std::nullopt;
  add_first(std::move(faults), results.faults);
  std::ranges::for_each(warnings, [&](auto& found) { add_first(std::move(found.second), results.warnings); });
}

}  // namespace rankwise::check
