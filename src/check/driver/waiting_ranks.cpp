#include "check/driver/waiting_ranks.hpp"

#include "check/judge/inconclusive_reasons.hpp"
#include "check/judge/updates.hpp"

namespace rankwise::check {
namespace {

// The collectives that ranks wait in. Their text includes each call's number, so it changes when a rank gets further.
std::string calls_waited_in(const report::Finding& failure) {
  std::string calls;
  for (const report::Detail& detail : failure.details) {
    calls += detail.label == "waiting" ? detail.text : "";
  }
  return calls;
}

// Adds an empty log for each rank that called no model.
Run with_every_rank(Run run) {
  for (int rank = 0; rank < run.world; ++rank) {
    if (run.rank(rank) == nullptr) {
      run.ranks.insert(run.ranks.begin() + rank, {.rank = rank, .world = run.world});
    }
  }
  return run;
}

}  // namespace

bool WaitingRanks::is_first_wait(const Recording& recording) {
  if (first_calls_ || !recording.failure || recording.stopped_early.empty()) {
    return false;
  }
  first_calls_ = calls_waited_in(*recording.failure);
  return true;
}

Recording WaitingRanks::resolve(Recording recording) const {
  if (!recording.failure || recording.stopped_early.empty()) {
    return recording;
  }
  report::Finding& failure = *recording.failure;
  Run& run = recording.stopped_early.back();
  if (find_skipped_step(run) || (first_calls_ && first_calls_ != calls_waited_in(failure))) {
    // A rank that takes no steps, such as one that only runs a teacher, has done all that was needed.
    for (RankLog& log : run.ranks) {
      log.stopped |= !log.ended && log.steps.empty();
      log.ended |= log.stopped;
    }
    return {.runs = std::move(recording.stopped_early), .collectives = std::move(recording.collectives)};
  }
  recording.inconclusive_reason = reason_for_unequal_models(with_every_rank(run));
  failure.summary = "went on through all the steps of the check, and never joined a call that others wait in";
  std::erase_if(failure.details, [](const report::Detail& detail) { return detail.label == "stack"; });
  return recording;
}

}  // namespace rankwise::check
