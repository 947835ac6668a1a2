#include "check/judge/exercise.hpp"

#include <algorithm>
#include <map>

#include "check/judge/renames.hpp"

namespace rankwise::check {
namespace {

/// The first step in which a parameter did each thing on any rank.
struct Use {
  bool is_held = false;
  std::optional<int> gradient;
  std::optional<int> moved;
};

void lower(std::optional<int>& first, int step) { first = std::min(first.value_or(step), step); }

void add_uses(const RankLog& log, int rounds, std::map<Path, Use>& uses) {
  std::map<int, const StepEvent*> steps;
  std::ranges::for_each(log.steps, [&](const StepEvent& step) { steps.try_emplace(step.round, &step); });
  for (const TensorEvent& event : log.tensors) {
    const auto step = steps.find(event.round);
    if ((event.role != Role::kGradient && event.role != Role::kUpdated) || event.round >= rounds ||
        step == steps.end() || step->second->kind == "call") {
      continue;
    }
    Use& use = uses[{event.model, event.name}];
    use.is_held |= event.held;
    if (!event.hash.empty() && !event.zero && !event.still) {
      lower(event.role == Role::kGradient ? use.gradient : use.moved, step->second->step);
    }
  }
}

}  // namespace

Exercise exercise_of(const Run& run, int rounds) {
  Exercise exercise;
  const auto used_by = [&](int step) { exercise.steps = std::max(exercise.steps, step + 1); };
  const auto miss = [&](report::Unchecked item) {
    if (std::ranges::count(exercise.missing, item) == 0) {
      exercise.missing.push_back(std::move(item));
    }
  };
  std::map<Path, Use> uses;
  bool has_optimizer = false;
  for (const RankLog& log : run.ranks) {
    add_uses(log, rounds, uses);
    has_optimizer |= std::ranges::count(log.steps, "optimizer", &StepEvent::kind) > 0;
    const std::vector<std::string>* before = nullptr;
    for (const auto& [step, names] : log.unstepped) {
      const auto has_stepped = [&](const std::string& name) { return std::ranges::count(names, name) == 0; };
      if (before != nullptr && std::ranges::any_of(*before, has_stepped)) {
        // A recording's last step ends with the calls that the one before it made, so it would leave this one out.
        used_by(step + 1);
      }
      before = &names;
    }
    for (const std::string& name : before == nullptr ? std::vector<std::string>{} : *before) {
      miss({name, "it never stepped"});
    }
  }
  const bool has_masters = !uses.empty() && uses.begin()->first.first < 0;
  for (const auto& [path, use] : uses) {
    if (use.is_held && !use.gradient) {
      exercise.missing.push_back({path.second, "its gradient was only zero or None"});
    } else if (use.is_held) {
      used_by(*use.gradient);
    }
    // A program with no optimizer may only compute gradients.
    if (use.gradient && has_optimizer && (use.is_held || has_masters) && !use.moved) {
      exercise.missing.push_back({path.second, "it hardly moved, so a wrong update would not show"});
    } else if (use.moved && (use.is_held || has_masters)) {
      used_by(*use.moved);
    }
  }
  return exercise;
}

}  // namespace rankwise::check
