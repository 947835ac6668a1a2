#include <fmt/format.h>

#include <climits>

#include "check/driver/stages.hpp"
#include "check/rules/changed_tensors.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

constexpr const char* kRaces = "races between streams";

bool are_races_unchecked(const CheckRuns& runs) {
  return std::ranges::count(runs.unchecked, kRaces, &report::Unchecked::name) > 0;
}

struct DelayedRun {
  const char* name;
  StreamDelay delay;
  const char* summary;
  const char* advice;
};

// A race may show in both runs, and it shows no later in the one that forces it. A tie goes to the first.
constexpr std::array kDelayedRuns{
    DelayedRun{
        "delayed-side", StreamDelay::kLaterStreams,
        "it changes when a side stream is delayed: another stream does not wait for that one, or reuses its memory",
        "call main.wait_stream(side) before using the side stream's results, and tensor.record_stream(side) for "
        "each tensor that it uses and that is freed before then"},
    DelayedRun{
        "delayed-main", StreamDelay::kEarlierStreams,
        "it changes when the main stream is delayed: another stream does not wait for that one, or reuses its memory",
        "call side.wait_stream(main) before the side stream uses what the main one has computed or still reads, and "
        "tensor.record_stream(main) for each tensor that the side stream makes and the main one uses"}};

// A prefetched batch is used a step after its kernels are launched, so a delay must outlast a step.
double seconds_to_delay(const std::vector<Run>& actual) {
  constexpr double kMargin = 1.5;
  constexpr double kLongest = 1;
  std::map<int, double> ends;
  for (const TensorEvent* weight : actual.back().ranks.front().with_role(Role::kUpdated)) {
    ends[weight->iteration] = weight->time;
  }
  return ends.size() < 2 ? 0 : std::min(kLongest, kMargin * (ends.rbegin()->second - std::next(ends.rbegin())->second));
}

Recording record_delayed(CheckRuns& runs, const std::string& name, StreamDelay delay) {
  RecordSettings settings = runs.first_steps();
  settings.delay = delay;
  settings.delay_seconds = seconds_to_delay(runs.actual);
  return runs.try_actual(name, settings);
}

class RaceSearch {
 public:
  RaceSearch(CheckRuns& runs, std::vector<Run> ordered) : runs_(runs), ordered_(std::move(ordered)) {}

  /// What the delay changes first. An exception that only the delayed run raises counts as the last of all changes.
  std::optional<FirstChange> try_delay(const DelayedRun& run) {
    Recording delayed = record_delayed(runs_, run.name, run.delay);
    if (delayed.failure) {  // It may have had another cause, such as a port that was taken.
      delayed = record_delayed(runs_, fmt::format("{}-again", run.name), run.delay);
    }
    std::optional<FirstChange> change;
    if (!delayed.failure) {
      for (size_t i = 0; !change && i < std::min(ordered_.size(), delayed.runs.size()); ++i) {
        change = confirmed_change(i, delayed.runs[i]);
      }
    } else if (delayed.failure->cause == Cause::kException || delayed.failure->cause == Cause::kMismatch) {
      change = {.position = {INT_MAX, 0}, .changes_training = true, .finding = *delayed.failure};
      change->finding.details.insert(change->finding.details.begin(), {"this time", delayed.failure->summary});
    } else {
      runs_.unchecked.push_back({kRaces, "a run with delayed streams failed: " + delayed.failure->summary});
    }
    if (change) {
      change->finding.cause = Cause::kRace;
      change->finding.summary = run.summary;
      change->finding.details.push_back({"advice", run.advice});
    }
    return change;
  }

 private:
  std::optional<FirstChange> confirmed_change(size_t group, const Run& delayed) {
    if (!first_change(ordered_[group], delayed, nullptr)) {
      return std::nullopt;
    }
    if (!again_) {
      again_ = record_delayed(runs_, "ordered-again", StreamDelay::kHost).runs;
    }
    std::optional<FirstChange> change =
        group < again_->size() ? first_change(ordered_[group], delayed, &(*again_)[group]) : std::nullopt;
    if (!change && !are_races_unchecked(runs_)) {
      runs_.unchecked.push_back({kRaces, "the program differs from run to run even when each operator is waited for"});
    }
    return change;
  }

  CheckRuns& runs_;
  std::vector<Run> ordered_;
  std::optional<std::vector<Run>> again_;
};

}  // namespace

std::optional<report::Report> find_stream_race(CheckRuns& runs) {
  const std::optional<std::string> source = fact_of(runs.actual, facts::kStreams);
  if (!source || runs.actual_collectives.fault) {
    return std::nullopt;
  }
  if (const auto device = fact_of(runs.actual, facts::kUndelayable)) {
    runs.unchecked.push_back({kRaces, fmt::format("PyTorch cannot delay a stream of {}", *device)});
    return std::nullopt;
  }
  Recording ordered = record_delayed(runs, "ordered", StreamDelay::kHost);
  if (ordered.failure) {
    runs.unchecked.push_back({kRaces, "a run that waits for each operator failed: " + ordered.failure->summary});
    return std::nullopt;
  }
  RaceSearch search(runs, std::move(ordered.runs));
  std::optional<FirstChange> first;
  for (const DelayedRun& run : kDelayedRuns) {
    const std::optional<FirstChange> change = search.try_delay(run);
    const auto order = [](const FirstChange& each) { return std::pair(!each.changes_training, each.position); };
    first = change && (!first || order(*change) < order(*first)) ? change : first;
  }
  if (!first) {
    if (!are_races_unchecked(runs)) {
      runs.notes.push_back(
          fmt::format("the program uses a side stream at {}; delaying streams changed nothing", *source));
    }
    return std::nullopt;
  }
  first->finding.details.push_back({"stream", "a side stream is first used at " + *source});
  if (!first->changes_training && steps_taken(runs.actual) == 0) {
    runs.warnings.push_back(first->finding);
    return std::nullopt;
  }
  if (!first->changes_training) {
    runs.unchecked.push_back({fmt::format("whether the program waits for {}", first->finding.name),
                              "it is not always ready when it is recorded, but the training does not change"});
    return std::nullopt;
  }
  return report::Report{
      .verdict = first->finding.phase ? Verdict::kMismatch : Verdict::kFailed,
      .subject = "the ranks with delayed streams against the same ranks with each operator waited for",
      .findings = {first->finding},
      .basis = report::Basis::kRepeat};
}

}  // namespace rankwise::check
