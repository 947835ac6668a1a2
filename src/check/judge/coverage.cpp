#include "check/judge/coverage.hpp"

#include <fmt/format.h>

#include "check/align/tuning.hpp"
#include "check/trace/facts.hpp"
#include "report/describe.hpp"

namespace rankwise::check {
namespace {

/// The first step in which a parameter had a non-zero gradient, and in which it moved, on any rank.
struct Use {
  bool is_held = false;
  std::optional<int> gradient;
  std::optional<int> moved;
};

void add_uses(const RankLog& log, int iterations, std::map<ModulePath, Use>& uses) {
  std::map<int, const StepEvent*> steps;
  std::ranges::for_each(log.steps, [&](const StepEvent& step) { steps.try_emplace(step.iteration, &step); });
  for (const TensorEvent& event : log.tensors) {
    const auto step = steps.find(event.iteration);
    if ((event.role != Role::kGradient && event.role != Role::kUpdated) || event.iteration >= iterations ||
        step == steps.end() || step->second->kind == step_kinds::kCall) {
      continue;
    }
    Use& use = uses[{event.model, event.name}];
    use.is_held |= event.held;
    if (!event.hash.empty() && !event.zero && !event.still) {
      std::optional<int>& first = event.role == Role::kGradient ? use.gradient : use.moved;
      first = std::min(first.value_or(step->second->step), step->second->step);
    }
  }
}

}  // namespace

TrainingCoverage training_coverage(const Run& run, int iterations) {
  TrainingCoverage coverage;
  const auto used_by = [&](int step) { coverage.steps = std::max(coverage.steps, step + 1); };
  std::map<ModulePath, Use> uses;
  bool has_optimizer = false;
  for (const RankLog& log : run.ranks) {
    add_uses(log, iterations, uses);
    has_optimizer |= std::ranges::count(log.steps, step_kinds::kOptimizer, &StepEvent::kind) > 0;
    const std::vector<std::string>* before = nullptr;
    for (const auto& [step, names] : log.unstepped) {
      const auto has_stepped = [&](const std::string& name) { return std::ranges::count(names, name) == 0; };
      if (before != nullptr && std::ranges::any_of(*before, has_stepped)) {
        // A recording's last step ends after as many optimizer calls as the step before it made. An optimizer that
        // first steps there would be left out, so one more step is needed.
        used_by(step + 1);
      }
      before = &names;
    }
    for (const std::string& name : before == nullptr ? std::vector<std::string>{} : *before) {
      if (std::ranges::count(coverage.missing, name, &report::Unchecked::name) == 0) {
        coverage.missing.push_back({name, "it never stepped"});
      }
    }
  }
  const bool has_masters = !uses.empty() && uses.begin()->first.first < 0;
  for (const auto& [path, use] : uses) {
    if (use.is_held && !use.gradient) {
      coverage.missing.push_back({path.second, "its gradient was only zero or None"});
    } else if (use.is_held) {
      used_by(*use.gradient);
    }
    // A program with no optimizer may only compute gradients.
    if (use.gradient && has_optimizer && (use.is_held || has_masters) && !use.moved) {
      coverage.missing.push_back({path.second, "it hardly moved, so a wrong update would not show"});
    } else if (use.moved && (use.is_held || has_masters)) {
      used_by(*use.moved);
    }
  }
  return coverage;
}

bool has_steps_of_calls(const Run& run) {
  return std::ranges::any_of(run.ranks, [](const RankLog& log) {
    return std::ranges::count(log.steps, step_kinds::kCall, &StepEvent::kind) > 0;
  });
}

Sensitivity sensitivity_of(const std::vector<JudgedPair>& all) {
  std::map<Phase, std::vector<double>> top_level;
  std::vector<std::pair<double, const TensorPair*>> limits;
  for (const JudgedPair& judged : all) {
    const TensorPair& pair = *judged.pair;
    if ((pair.phase == Phase::kBackward || pair.phase == Phase::kForward) && pair.total.expected2 > 0 &&
        tensor::is_floating(pair.reference.dtype())) {
      limits.emplace_back(pair.relative(judged.limit.whole), &pair);
      if (pair.is_top_level) {
        top_level[pair.phase].push_back(limits.back().first);
      }
    }
  }
  if (top_level.empty()) {
    return {};
  }
  Sensitivity sensitivity{.typical = upper_median(top_level.rbegin()->second), .largest = 0, .outliers = {}};
  const double bound =
      std::min(*sensitivity.typical * tuning::kOutlyingLimit, std::max(*sensitivity.typical, tuning::kMaxSensitivity));
  std::map<Phase, double> worst;
  for (const auto& [limit, pair] : limits) {
    double& largest = limit <= bound ? *sensitivity.largest : worst[pair->phase];
    largest = std::max(largest, limit);
  }
  for (const auto& [limit, pair] : limits) {
    if (limit > bound) {
      sensitivity.outliers.push_back(
          {pair->display_name(),
           fmt::format("rounding moves its {} so much that a relative error of up to {} could pass",
                       noun_of(pair->phase), report::describe_number(worst[pair->phase]))});
    }
  }
  return sensitivity;
}

std::vector<report::Unchecked> unchecked_features(const Comparison& comparison) {
  std::vector<report::Unchecked> items = training_coverage(*comparison.reference, comparison.iterations).missing;
  if (has_steps_of_calls(*comparison.reference)) {
    items.push_back({"gradients", "those of torch.func and autograd.grad are seen only in the weights that they give"});
  }
  for (const Run* run : {comparison.actual, comparison.reference}) {
    for (const RankLog& log : run->ranks) {
      std::ranges::for_each(log.unchecked, [&](const UncheckedEvent& e) { items.push_back({e.name, e.why}); });
    }
    for (const auto& [fact, name, why] : {
             std::tuple(facts::kPassesLeftOut, "later model calls", "only the first {} of a step are recorded"),
             {facts::kEvaluationsLeftOut, "later calls without gradients",
              "only the first {} between two steps are recorded"},
             {facts::kLongInference, "the rest of the program", "it was stopped after {} model calls with no training"},
             {facts::kCompiled, "modules inside torch.compile",
              "only the compiled model's outputs and gradients are seen"},
             {facts::kOtherThreads, "module calls in other threads",
              "only the thread that first called a model is recorded"},
         }) {
      if (const std::optional<std::string> detail = run->fact(fact)) {
        items.push_back({name, fmt::format(fmt::runtime(why), *detail)});
      }
    }
  }
  return items;
}

}  // namespace rankwise::check
