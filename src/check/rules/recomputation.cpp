#include <fmt/format.h>

#include <algorithm>

#include "check/align/parameter_layout.hpp"
#include "check/align/tuning.hpp"
#include "check/noise/noise.hpp"
#include "check/rules/ranks.hpp"
#include "check/rules/rules.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

bool is_redrawn(const TensorEvent& event) { return event.slot == "draw"; }

/// A recomputed tensor that is near none of those that it should repeat.
struct Unrepeated {
  const RankLog* log;
  const TensorEvent* event;
  double error;  ///< Its least distance from them.
};

std::optional<Unrepeated> first_on_rank(const Run& run, const RankLog& log, double limit) {
  using Series = std::tuple<int, ModulePath, std::string, tensor::Shape, tensor::DType>;
  std::map<Series, std::vector<const TensorEvent*>> firsts;
  for (const TensorEvent& event : log.tensors) {
    const bool is_draw = event.role == Role::kDraw || (event.role == Role::kRecomputed && is_redrawn(event));
    if (!is_draw && event.role != Role::kOutput && event.role != Role::kRecomputed) {
      continue;
    }
    auto& same = firsts[{event.iteration, is_draw ? ModulePath{} : path_of(event), is_draw ? "draw" : event.slot,
                         event.shape, event.dtype}];
    if (event.role != Role::kRecomputed) {
      same.push_back(&event);
    } else if (!same.empty() && std::ranges::count(same, event.hash, &TensorEvent::hash) == 0) {
      double least = HUGE_VAL;
      std::ranges::for_each(same, [&](auto* first) { least = std::min(least, relative_distance(run, event, *first)); });
      if (least > limit) {
        return Unrepeated{&log, &event, least};
      }
    }
  }
  return std::nullopt;
}

// For each rank, in the first step that has any.
std::vector<Unrepeated> first_unrepeated(const Run& run, double limit) {
  std::map<int, std::vector<Unrepeated>> by_step;
  for (const RankLog& log : run.ranks) {
    const bool is_whole = log.facts.contains(facts::kRecomputes) && !log.facts.contains(facts::kPassesLeftOut);
    if (const std::optional<Unrepeated> found = is_whole ? first_on_rank(run, log, limit) : std::nullopt) {
      by_step[log.step_of(found->event->iteration)].push_back(*found);
    }
  }
  return by_step.empty() ? std::vector<Unrepeated>{} : by_step.begin()->second;
}

}  // namespace

void check_recomputation(const Run& run, RuleResults& results) {
  const double limit = tuning::recomputation_limit(precision_of(run));
  const std::vector<Unrepeated> found = first_unrepeated(run, limit);
  if (found.empty()) {
    return;
  }
  const auto& [log, event, error] = found.front();
  report::Finding& finding = results.faults.emplace_back(
      finding_in(*log, *event, Phase::kBackward, Cause::kRecompute,
                 is_redrawn(*event) ? "activation checkpointing draws other random numbers than the forward pass did"
                                    : "activation checkpointing computes another output than the forward pass did",
                 {}));
  // A rank that is just under the limit shares the fault of one that is just over it.
  std::set<int> ranks;
  for (const std::vector<Unrepeated>& over : {found, first_unrepeated(run, std::min(limit, error / 10))}) {
    std::ranges::for_each(over, [&](const Unrepeated& each) { ranks.insert(each.log->rank); });
  }
  finding.ranks.assign(ranks.begin(), ranks.end());
  finding.error = error;
  finding.details.push_back({"advice",
                             "a recomputation needs the forward pass's generator states (preserve_rng_state), "
                             "autocast, inputs and module attributes"});
}

}  // namespace rankwise::check
