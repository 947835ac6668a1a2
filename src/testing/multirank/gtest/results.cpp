#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdio>
#include <map>

#include "failure/blame/traceback.hpp"
#include "report/escape.hpp"
#include "testing/multirank/gtest/test_run.hpp"

// Passes the ranks' results to GoogleTest in the parent process.
namespace rankwise::testing {
namespace {

using Kind = TestEvent::Kind;
using Part = ::testing::TestPartResult;

struct EventGroup {
  TestEvent event;
  std::vector<int> ranks;
};

/// Groups the equal events of one kind across ranks, in the order in which each first happened.
std::vector<EventGroup> group_events(const std::vector<TestEvents>& events, Kind kind) {
  std::vector<EventGroup> groups;
  std::map<std::tuple<std::string, int, std::string>, size_t> places;
  for (int rank = 0; rank < std::ssize(events); ++rank) {
    for (const TestEvent& event : events[rank]) {
      if (event.kind != kind) {
        continue;
      }
      const auto [place, is_new] = places.try_emplace({event.place, event.line, event.text}, groups.size());
      EventGroup& group = is_new ? groups.emplace_back(EventGroup{event, {}}) : groups[place->second];
      group.event.time = std::min(group.event.time, event.time);
      if (is_new || group.ranks.back() != rank) {
        group.ranks.push_back(rank);
      }
    }
  }
  std::ranges::stable_sort(groups, {}, [](const EventGroup& group) { return group.event.time; });
  return groups;
}

// An event with no source line, such as an exception or a crash, is reported at the test's definition.
void add_part(Part::Type type, const TestEvent& at, const std::string& text) {
  const ::testing::TestInfo& test = *::testing::UnitTest::GetInstance()->current_test_info();
  const bool has_place = !at.place.empty();
  GTEST_MESSAGE_AT_(has_place ? at.place.c_str() : test.file(), has_place ? at.line : test.line(), text.c_str(), type);
}

void record_properties(const std::vector<TestEvents>& events) {
  std::map<std::string, std::vector<EventGroup>> by_key;
  for (const EventGroup& property : group_events(events, Kind::kProperty)) {
    by_key[property.event.place].push_back(property);
  }
  for (const auto& [key, values] : by_key) {
    for (const EventGroup& value : values) {
      for (const int rank : value.ranks) {
        ::testing::Test::RecordProperty(values.size() == 1 ? key : fmt::format("{}.rank{}", key, rank),
                                        value.event.text);
      }
    }
  }
}

void report_first_failure(report::Report report, std::vector<EventGroup>& failures,
                          const std::vector<EventGroup>& skips) {
  TestEvent place;
  if (!report.findings.empty()) {
    const report::Finding& first = report.findings.front();
    ::testing::Test::RecordProperty("rankwise_cause", std::string(report::to_string(first.cause)));
    ::testing::Test::RecordProperty("rankwise_ranks", fmt::format("{}", first.ranks));
    ::testing::Test::RecordProperty("rankwise_summary", first.summary);
    const auto reported = std::ranges::find_if(failures, [&](const EventGroup& failure) {
      return message_of(failure.event) == first.summary && std::ranges::includes(first.ranks, failure.ranks);
    });
    if (reported != failures.end()) {
      place = reported->event;
      failures.erase(reported);
    }
  }
  for (const EventGroup& skip : skips) {
    report.notes.push_back(
        fmt::format("{} skipped the test: {}", report::describe_ranks(skip.ranks), message_of(skip.event)));
  }
  add_part(Part::kNonFatalFailure, place, report::render_text(report, false));
}

std::string cause_of(const report::Report& report) {
  if (report.findings.empty()) {
    return "unknown";
  }
  const report::Finding& first = report.findings.front();
  const auto place = std::ranges::find(first.details, "raised at", &report::Detail::label);
  return std::string(report::to_string(first.cause)) +
         (place == first.details.end() ? ": " + first.summary : " at " + place->text);
}

/// Gives a repeated test its counts as properties, and ends the program by printing the failure rates.
class FailureRates : public ::testing::EmptyTestEventListener {
 public:
  /// GoogleTest takes ownership.
  FailureRates() { ::testing::UnitTest::GetInstance()->listeners().Append(this); }

  /// `cause` is empty for a run that passed.
  void count(const std::string& test, const std::string& cause) {
    RunCounts& counts = counts_[test];
    ++counts.runs;
    if (!cause.empty()) {
      ++counts.failures;
      ++counts.causes[cause];
    }
    // GoogleTest's XML holds only the last run, so each run records the totals so far.
    if (counts.runs > 1) {
      ::testing::Test::RecordProperty("rankwise_runs", counts.runs);
      ::testing::Test::RecordProperty("rankwise_failures", counts.failures);
      ::testing::Test::RecordProperty("rankwise_flaky", counts.is_flaky() ? "true" : "false");
    }
  }

 private:
  struct RunCounts {
    [[nodiscard]] bool is_flaky() const { return failures > 0 && failures < runs; }

    int runs = 0;
    int failures = 0;
    std::map<std::string, int> causes;
  };

  void OnTestProgramEnd(const ::testing::UnitTest& /*tests*/) override {
    for (const auto& [test, counts] : counts_) {
      if (counts.runs > 1 && counts.failures > 0) {
        fmt::print("{} {}: failed {} of {} runs ({:.3g}%)\n", counts.is_flaky() ? "FLAKY" : "FAILING", test,
                   counts.failures, counts.runs, 100.0 * counts.failures / counts.runs);
        for (const auto& [cause, count] : counts.causes) {
          fmt::print("  {} x {}\n", count, report::one_line(cause));
        }
      }
    }
    std::fflush(stdout);
  }

  std::map<std::string, RunCounts> counts_;
};

}  // namespace

void report_results(const std::string& test, const TestRun& run) {
  record_properties(run.events);
  std::vector<EventGroup> failures = group_events(run.events, Kind::kFailure);
  const std::vector<EventGroup> skips = group_events(run.events, Kind::kSkip);
  if (run.report.verdict != report::Verdict::kOk) {
    report_first_failure(run.report, failures, skips);
  }
  if (run.report.verdict != report::Verdict::kOk || !skips.empty()) {
    std::erase_if(failures, [](const EventGroup& failure) {
      return failure.event.place.empty() && failure::kind_of(failure.event.text) >= failure::RankError::Kind::kLostPeer;
    });
  }
  for (const auto& [event, ranks] : failures) {
    add_part(Part::kNonFatalFailure, event, fmt::format("On {}: {}", report::describe_ranks(ranks), message_of(event)));
  }
  if (!skips.empty() && !::testing::Test::HasFailure()) {
    const auto& [event, ranks] = skips.front();
    const std::string who =
        ranks.size() == run.events.size() ? "" : fmt::format("On {}: ", report::describe_ranks(ranks));
    add_part(Part::kSkip, event, who + message_of(event));
  }
  if (!::testing::Test::IsSkipped()) {
    static auto* const kRates = new FailureRates;
    kRates->count(test, ::testing::Test::HasFailure() ? cause_of(run.report) : "");
  }
}

void skip_test(const std::string& reason) { add_part(Part::kSkip, {}, reason); }

}  // namespace rankwise::testing
