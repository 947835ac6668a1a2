#include "check/driver/waiting_ranks.hpp"

#include <algorithm>

#include "check/judge/uneven_steps.hpp"

namespace rankwise::check {
namespace {

// Each call is described with its number.
std::string calls_waited_in(const report::Finding& failure) {
  std::string calls;
  for (const report::Detail& detail : failure.details) {
    calls += detail.label == "waiting" ? detail.text : "";
  }
  return calls;
}

// A rank that has called no model has no log.
Run with_every_rank(Run run) {
  for (int rank = 0; rank < run.world; ++rank) {
    if (run.rank(rank) == nullptr) {
      run.ranks.insert(run.ranks.begin() + rank, {.rank = rank, .world = run.world});
    }
  }
  return run;
}

}  // namespace

bool WaitingRanks::are_new(const Recording& recording) {
  if (first_calls_ || !recording.failure || recording.stopped_early.empty()) {
    return false;
  }
  first_calls_ = calls_waited_in(*recording.failure);
  return true;
}

Recording WaitingRanks::settle(Recording recording) const {
  if (!recording.failure || recording.stopped_early.empty()) {
    return recording;
  }
  report::Finding& failure = *recording.failure;
  Run& run = recording.stopped_early.back();
  if (skipped_step(run) || (first_calls_ && first_calls_ != calls_waited_in(failure))) {
    // A rank that takes no steps, such as one that only runs a teacher, has done all that was needed.
    for (RankLog& log : run.ranks) {
      log.stopped |= !log.ended && log.steps.empty();
      log.ended |= log.stopped;
    }
    return {.runs = std::move(recording.stopped_early),
            .failure = {},
            .excuse = {},
            .watched = std::move(recording.watched)};
  }
  recording.excuse = excuse_own_training(with_every_rank(run));
  failure.summary = "went on through all the steps of the check, and never joined a call that others wait in";
  std::erase_if(failure.details, [](const report::Detail& detail) { return detail.label == "stack"; });
  return recording;
}

}  // namespace rankwise::check
