#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "check/align/slices.hpp"
#include "check/align/tuning.hpp"
#include "check/rules/ranks.hpp"
#include "check/rules/rules.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

using Group = std::vector<const RankLog*>;

// A finding if the ranks of `group` have other values for `input`, which is the first one's.
std::optional<report::Finding> find_other_input(const Run& run, const Group& group, const TensorEvent& input) {
  std::map<int, std::string> values;
  bool differs = false;
  for (const RankLog* log : group) {
    const TensorEvent* own = log->find(input.key);
    if (own == nullptr || own->computed || own->placement || own->shape != input.shape) {
      return std::nullopt;
    }
    const double limit = tensor::is_floating(input.dtype) ? tuning::rule_limit(input.dtype) : 0;
    differs |= relative_distance(run, *own, input) > limit;
    values[log->rank] = own->hash;
  }
  if (!differs) {
    return std::nullopt;
  }
  std::vector<int> ranks;
  std::ranges::transform(group, std::back_inserter(ranks), &RankLog::rank);
  report::Finding finding = finding_in(
      *group.front(), input, Phase::kInput, Cause::kReplicas,
      fmt::format("{} compute one model between them, and were given different inputs", report::describe_ranks(ranks)),
      minority_of(values));
  finding.details = {{"argument", input.slot},
                     {"advice",
                      "ranks of one tensor-parallel group need the same batches and the same sampled tokens; "
                      "seed and shard by the data-parallel rank, or broadcast"}};
  if (const RankLog& log = *group.front(); log.steps.empty()) {
    finding.step = static_cast<int>(std::ranges::count_if(
        log.calls, [&](const CallEvent& call) { return call.parent < 0 && call.id < input.call; }));
  }
  return finding;
}

std::optional<report::Finding> find_other_input(const Run& run, const Group& group, int pass) {
  for (const TensorEvent* input : group.front()->with_role(Role::kInput)) {
    if (auto finding = pass < 0 || input->call == pass ? find_other_input(run, group, *input) : std::nullopt) {
      return finding;
    }
  }
  return std::nullopt;
}

std::optional<report::Finding> find_in_declared_groups(const Run& run) {
  std::map<std::string, Group> named;
  // By the ranks and the turn: each rank's first tensor of a pass that it declares replicated.
  std::map<std::pair<std::string, size_t>, std::vector<std::pair<const RankLog*, const TensorEvent*>>> replicated;
  for (const RankLog& log : run.ranks) {
    if (const auto fact = log.facts.find(facts::kInputGroup); fact != log.facts.end()) {
      named[fact->second].push_back(&log);
    }
    const std::vector<const TensorEvent*> events = log.with_role(Role::kReplicated);
    for (size_t turn = 0; turn < events.size(); ++turn) {
      replicated[{events[turn]->slot, turn}].emplace_back(&log, events[turn]);
    }
  }
  for (const auto& [ranks, group] : named) {
    if (auto finding = find_other_input(run, group, -1)) {
      return finding;
    }
  }
  for (const auto& [place, members] : replicated) {
    const TensorEvent& first = *members.front().second;
    Group group;
    bool differs = false;
    for (const auto& [log, event] : members) {
      group.push_back(log);
      differs |= event->shape == first.shape && relative_distance(run, *event, first) > tuning::rule_limit(first.dtype);
    }
    if (auto finding = differs ? find_other_input(run, group, first.call) : std::nullopt) {
      return finding;
    }
  }
  return std::nullopt;
}

// Whether `output` has a row of its own for each sample of an input of its pass, and so cannot be a gathered one.
bool follows_samples(const Run& run, const RankLog& log, const TensorEvent& output) {
  const auto has_same_samples = [&](const TensorEvent* input) {
    return input->call == output.call && input->shape.size() + 1 >= output.shape.size() &&
           std::equal(output.shape.begin(), output.shape.end() - 1, input->shape.begin());
  };
  return output.shape.size() > 1 && std::ranges::any_of(log.data_inputs(), has_same_samples) &&
         count_distinct(hash_slices(whole_or_row_sums({&run, &log, &output}), 0)) > 1;
}

// Ranks that compute apart may still sample the same actions or labels, or return an input that they share.
bool may_be_equal_by_chance(const Run& run, const RankLog& log, const TensorEvent& output) {
  const tensor::Tensor values = whole_or_row_sums({&run, &log, &output});
  const auto is_whole_number = [&](std::int64_t i) { return values.at(i) == std::round(values.at(i)); };
  return std::ranges::all_of(std::views::iota(std::int64_t{0}, values.numel()), is_whole_number) ||
         std::ranges::count(log.with_role(Role::kInput), output.hash, &TensorEvent::hash) > 0;
}

}  // namespace

void check_declared_inputs(const Run& run, RuleResults& results) {
  if (auto finding = find_in_declared_groups(run)) {
    results.faults.push_back(std::move(*finding));
  }
}

void check_combined_inputs(const Run& run, RuleResults& results) {
  const RankLog& first = run.ranks.front();
  for (const TensorEvent* output :
       run.fact(facts::kDataParallel) ? std::vector<const TensorEvent*>{} : first.with_role(Role::kOutput)) {
    Group group;
    for (const RankLog& log : run.ranks) {
      if (const TensorEvent* own = log.find(output->key); own != nullptr && own->hash == output->hash) {
        group.push_back(&log);
      }
    }
    if (auto finding = group.size() > 1 && output->name.empty() && follows_samples(run, first, *output) &&
                               !may_be_equal_by_chance(run, first, *output)
                           ? find_other_input(run, group, output->call)
                           : std::nullopt) {
      results.faults.push_back(std::move(*finding));
      return;
    }
  }
}

}  // namespace rankwise::check
