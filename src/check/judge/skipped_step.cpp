#include "check/judge/uneven_steps.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

namespace rankwise::check {
namespace {

int last_stepped_round(const RankLog& log) { return log.steps.empty() ? -1 : log.steps.back().round; }

size_t count_trained_models(const RankLog& log) {
  std::set<int> models;
  for (const TensorEvent& event : log.tensors) {
    if (event.role == Role::kUpdated && event.held && event.model >= 0) {
      models.insert(event.model);
    }
  }
  return models.size();
}

std::map<int, int> trained_passes_by_round(const RankLog& log) {
  std::map<int, int> passes;
  for (const CallEvent& call : log.calls) {
    if (call.parent < 0 && log.trained_passes.contains(call.pass)) {
      ++passes[call.round];
    }
  }
  return passes;
}

// The first round in which `log` made more backward passes than `leader`, if they made as many in each before it.
std::optional<int> first_longer_round(const RankLog& log, const RankLog& leader) {
  const std::map<int, int> own = trained_passes_by_round(log);
  const std::map<int, int> usual = trained_passes_by_round(leader);
  const auto [longer, shorter] = std::ranges::mismatch(own, usual);
  const bool is_longer = longer != own.end() && shorter != usual.end() && longer->first == shorter->first &&
                         longer->second > shorter->second;
  // A rank that makes more passes in every step only accumulates over more batches.
  const auto is_usual = [&](const auto& round) { return is_longer && round.second == shorter->second; };
  return std::ranges::any_of(own, is_usual) ? std::optional(longer->first) : std::nullopt;
}

}  // namespace

std::optional<std::string> excuse_own_training(const Run& run) {
  for (const RankLog& leader : run.ranks) {
    const size_t trained = count_trained_models(leader);
    for (const RankLog& other : run.ranks) {
      if (trained > other.model_types.size() && last_stepped_round(leader) > last_stepped_round(other) &&
          (!other.steps.empty() || !other.ended)) {
        return fmt::format(
            "rank {} trains a model that rank {} does not have, as in a search for a learning rate, so their steps "
            "cannot be paired; switch that training off for the check, or do it on every rank",
            leader.rank, other.rank);
      }
    }
  }
  return std::nullopt;
}

std::optional<report::Finding> skipped_step(const Run& run) {
  const RankLog& leader = *std::ranges::max_element(run.ranks, {}, last_stepped_round);
  std::map<int, std::vector<int>> skippers;
  for (const RankLog& log : run.ranks) {
    const bool is_behind = last_stepped_round(log) < last_stepped_round(leader);
    if (const std::optional<int> round = is_behind ? first_longer_round(log, leader) : std::nullopt) {
      skippers[*round].push_back(log.rank);
    }
  }
  if (skippers.empty()) {
    return std::nullopt;
  }
  const auto& [round, ranks] = *skippers.begin();
  const auto step = std::ranges::find(leader.steps, round, &StepEvent::round);
  const std::vector<TensorEvent>& tensors = run.rank(ranks.front())->tensors;
  const auto weight =
      std::ranges::find_if(tensors, [](const TensorEvent& e) { return e.role == Role::kUpdated && e.held; });
  if (step == leader.steps.end() || step->kind != "optimizer") {
    return std::nullopt;
  }
  return report::Finding{
      .cause = report::Cause::kStale,
      .ranks = ranks,
      .step = step->step,
      .phase = report::Phase::kUpdate,
      .name = weight == tensors.end() ? "all weights" : weight->name,
      .shape = weight == tensors.end() ? tensor::Shape{} : whole_shape(*weight),
      .summary = fmt::format("the optimizer's step was left out on {}, while rank {} took it",
                             report::describe_ranks(ranks), leader.rank),
      .details = {{"advice", "a step that is skipped, as on a loss that is not finite, must be skipped by all ranks"}}};
}

}  // namespace rankwise::check
