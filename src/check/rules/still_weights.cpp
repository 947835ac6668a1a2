#include <fmt/format.h>

#include <algorithm>

#include "check/align/comparison.hpp"
#include "check/align/tuning.hpp"
#include "check/noise/noise.hpp"
#include "check/rules/ranks.hpp"
#include "check/rules/rules.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

/// What the ranks did with one parameter.
struct WeightHistory {
  RecordedTensor initial;
  std::set<int> steps_with_gradient;
  std::set<int> ranks;
  bool is_held = false;
  bool has_moved = false;
  bool was_read_again = false;
};

std::map<ModulePath, WeightHistory> weight_histories(const Run& run) {
  std::map<ModulePath, WeightHistory> weights;
  for (const RankLog& log : run.ranks) {
    std::map<ModulePath, const TensorEvent*> initial;
    for (const TensorEvent& event : log.tensors) {
      if (event.role == Role::kInitial) {
        initial[path_of(event)] = &event;
        weights.try_emplace(path_of(event), WeightHistory{.initial = {&run, &log, &event}});
      } else if ((event.role == Role::kGradient || event.role == Role::kUpdated) && initial.contains(path_of(event))) {
        WeightHistory& weight = weights.at(path_of(event));
        weight.is_held |= event.held;
        weight.was_read_again |= event.role == Role::kUpdated;
        weight.has_moved |= event.role == Role::kUpdated && event.hash != initial.at(path_of(event))->hash;
        if (event.role == Role::kGradient && !event.hash.empty() && !event.zero) {
          weight.steps_with_gradient.insert(event.iteration);
          weight.ranks.insert(log.rank);
        }
      }
    }
  }
  return weights;
}

// The parameters whose first gradients are more than rounding.
std::set<ModulePath> with_real_gradients(const Run& run) {
  std::map<ModulePath, double> sizes;
  for (const RankLog& log : run.ranks) {
    for (const TensorEvent* event : log.with_role(Role::kGradient)) {
      if (!event->hash.empty() && !event->zero && sizes[path_of(*event)] == 0) {
        sizes[path_of(*event)] =
            std::sqrt(run.values(*event).squared_norm() / static_cast<double>(tensor::numel_of(event->shape)));
      }
    }
  }
  std::vector<double> all;
  std::ranges::for_each(sizes, [&](const auto& entry) { all.push_back(entry.second); });
  const double typical = upper_median(all);
  const double share = std::max(tuning::kNegligibleGradient, 4 * tensor::unit_roundoff(precision_of(run)));
  std::set<ModulePath> paths;
  for (const auto& [path, size] : sizes) {
    if (size > share * typical) {
      paths.insert(path);
    }
  }
  return paths;
}

// Whether no later step is likely to be larger: the program has ended, or its warm-up has.
bool has_seen_full_steps(const RankLog& log) {
  const auto highest = [](const StepEvent& step) {
    return step.learning_rates.empty() ? 0 : std::ranges::max(step.learning_rates);
  };
  const int steps = count_steps(log).steps;
  return (log.ran_to_its_end() && steps > 1) || (steps >= tuning::kMaxSteps && highest(log.steps.back()) > 0 &&
                                                 highest(log.steps.back()) <= highest(log.steps[log.steps.size() / 2]));
}

// A fixed network, such as that of a perceptual loss, may have been left with gradients.
bool is_only_evaluated(const RankLog& log, const ModulePath& weight) {
  return std::ranges::none_of(log.calls,
                              [&](const CallEvent& call) {
                                return call.model == weight.first && !call.evaluates &&
                                       call.name == parent_of(weight).second;
                              }) &&
         std::ranges::any_of(log.calls,
                             [&](const CallEvent& call) { return call.model == weight.first && call.evaluates; });
}

}  // namespace

void check_weights_move(const Run& longest, const Run& run, RuleResults& results) {
  const std::map<ModulePath, WeightHistory> weights = weight_histories(longest);
  const auto is_moving = [](const auto& entry) { return entry.second.has_moved; };
  const bool has_masters = !weights.empty() && weights.begin()->first.first < 0 && is_moving(*weights.begin());
  const RankLog& first = longest.ranks.front();
  if (has_masters || first.steps.empty() || first.steps.front().kind != step_kinds::kOptimizer) {
    return;
  }
  std::optional<std::set<ModulePath>> real;
  for (const bool is_held : {false, true}) {
    std::vector<std::string> names;
    const WeightHistory* example = nullptr;
    for (const auto& [path, weight] : weights) {
      if (weight.has_moved || weight.is_held != is_held || weight.steps_with_gradient.size() < 2 ||
          !weight.was_read_again ||
          (is_held ? !has_seen_full_steps(first)
                   : is_only_evaluated(*weight.initial.log, path) && std::ranges::any_of(weights, is_moving))) {
        continue;
      }
      if (!real) {
        real = with_real_gradients(run);
      }
      if (real->contains(path)) {
        names.push_back(path.second);
        example = example == nullptr ? &weight : example;
      }
    }
    if (example == nullptr) {
      continue;
    }
    const TensorEvent& event = *example->initial.event;
    report::Finding warning =
        finding_in(*example->initial.log, event, Phase::kUpdate, Cause::kFrozen,
                   fmt::format("it has a gradient, and kept its bits for {} steps{}", count_steps(first).steps,
                               is_held ? "" : ": no optimizer holds it"),
                   {});
    report::name_the_others(names, warning);
    warning.details.push_back(
        {"advice", !is_held ? "make the optimizer after the model is wrapped and complete, or set requires_grad=False"
                   : tensor::size_of(event.dtype) == 2
                       ? "its updates are lost to rounding in 16 bits; keep a copy in float32"
                       : "look at the learning rate of its group"});
    results.warnings.push_back(std::move(warning));
  }
}

}  // namespace rankwise::check
