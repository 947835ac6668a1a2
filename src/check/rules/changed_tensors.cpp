#include "check/rules/changed_tensors.hpp"

#include "check/align/tuning.hpp"
#include "check/noise/noise.hpp"
#include "check/rules/ranks.hpp"
#include "tensor/compare/distance.hpp"

namespace rankwise::check {
namespace {

const std::map<Role, Phase> kPhases{{Role::kInput, Phase::kInput},
                                    {Role::kOutput, Phase::kForward},
                                    {Role::kOutputGradient, Phase::kBackward},
                                    {Role::kGradient, Phase::kBackward},
                                    {Role::kUpdated, Phase::kUpdate}};

// How far the same rank's tensor in `other` is from `event` of `usual`, relative to that. Zero if there is none.
double change_in(const Run& other, const Run& usual, int rank, const TensorEvent& event) {
  const TensorEvent* same = other.rank(rank) == nullptr ? nullptr : other.rank(rank)->find(event.key);
  if (same == nullptr || same->hash == event.hash || same->hash.empty() || event.hash.empty()) {
    return 0;
  }
  if (same->shape != event.shape) {
    return HUGE_VAL;
  }
  const std::optional<tensor::Distance> change = distance_between({&other, nullptr, same}, {&usual, nullptr, &event});
  if (!change) {
    usual.incomparable.insert(event.name);
  }
  return change ? relative_size(*change) : 0;
}

std::optional<FirstChange> first_on_rank(const Run& usual, const RankLog& log, const Run& changed, const Run* again) {
  const double limit = tuning::change_limit(precision_of(usual));
  const auto change_of = [&](const TensorEvent& event) { return change_in(changed, usual, log.rank, event); };
  const auto has_changed = [&](const TensorEvent& event) {
    const double error = kPhases.contains(event.role) ? change_of(event) : 0;
    return error > limit &&
           (again == nullptr || error > tuning::kChangeOverRepeat * change_in(*again, usual, log.rank, event));
  };
  const auto event = std::ranges::find_if(log.tensors, has_changed);
  if (event == log.tensors.end()) {
    return std::nullopt;
  }
  FirstChange change{
      .position = {event->iteration, event - std::ranges::find(log.tensors, event->iteration, &TensorEvent::iteration)},
      .changes_training =
          std::ranges::any_of(log.with_role(Role::kGradient), [&](auto* each) { return has_changed(*each); }) &&
          std::ranges::any_of(log.with_role(Role::kUpdated), [&](auto* each) { return change_of(*each) > 0; }),
      .finding = finding_in(log, *event, kPhases.at(event->role), Cause::kNone, "", {log.rank})};
  change.finding.error = change_of(*event);
  return change;
}

}  // namespace

std::optional<FirstChange> first_change(const Run& usual, const Run& changed, const Run* again) {
  std::vector<FirstChange> changes;
  for (const RankLog& log : usual.ranks) {
    if (std::optional<FirstChange> change = first_on_rank(usual, log, changed, again)) {
      changes.push_back(*std::move(change));
    }
  }
  if (changes.empty()) {
    return std::nullopt;
  }
  FirstChange first = std::ranges::min(changes, {}, &FirstChange::position);
  const auto place_of = [](const report::Finding& each) { return std::tie(each.step, each.phase, each.name); };
  first.changes_training = std::ranges::any_of(changes, &FirstChange::changes_training);
  first.finding.ranks.clear();
  for (const FirstChange& change : changes) {
    if (place_of(change.finding) == place_of(first.finding)) {
      first.finding.ranks.push_back(change.finding.ranks.front());
    }
  }
  return first;
}

}  // namespace rankwise::check
