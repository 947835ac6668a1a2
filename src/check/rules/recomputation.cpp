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

// The first recomputed tensor of `log` that is near none of those that it should repeat, with its least distance.
std::optional<std::pair<const TensorEvent*, double>> first_unrepeated(const Run& run, const RankLog& log,
                                                                      double limit) {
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
        return std::pair(&event, least);
      }
    }
  }
  return std::nullopt;
}

}  // namespace

void check_recomputation(const Run& run, RuleResults& results) {
  std::optional<report::Finding> first;
  for (const RankLog& log : run.ranks) {
    const auto found = log.facts.contains(facts::kRecomputes) && !log.facts.contains(facts::kPassesLeftOut)
                           ? first_unrepeated(run, log, tuning::recomputation_limit(precision_of(run)))
                           : std::nullopt;
    if (!found) {
      continue;
    }
    const auto& [event, error] = *found;
    if (first && first->step == log.step_of(event->iteration)) {
      first->ranks.push_back(log.rank);
    } else if (!first || first->step > log.step_of(event->iteration)) {
      first = finding_in(log, *event, Phase::kBackward, Cause::kRecompute,
                         is_redrawn(*event)
                             ? "activation checkpointing draws other random numbers than the forward pass did"
                             : "activation checkpointing computes another output than the forward pass did",
                         {log.rank});
      first->error = error;
      first->details.push_back({"advice",
                                "a recomputation needs the forward pass's generator states (preserve_rng_state), "
                                "autocast, inputs and module attributes"});
    }
  }
  if (first) {
    results.faults.push_back(std::move(*first));
  }
}

}  // namespace rankwise::check
