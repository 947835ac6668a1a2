#include "testing/multirank/gtest/results.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>

#include "failure/blame/traceback.hpp"

namespace rankwise::testing {
namespace {

using Kind = TestEvent::Kind;
using Part = ::testing::TestPartResult;

struct Folded {
  TestEvent event;
  std::vector<int> ranks;
};

/// In the order in which they first happened.
std::vector<Folded> fold(const std::vector<TestJournal>& journals, Kind kind) {
  std::vector<Folded> folded;
  std::map<std::tuple<std::string, int, std::string>, size_t> places;
  for (int rank = 0; rank < std::ssize(journals); ++rank) {
    for (const TestEvent& event : journals[rank]) {
      if (event.kind != kind) {
        continue;
      }
      const auto [place, is_new] = places.try_emplace({event.place, event.line, event.text}, folded.size());
      Folded& alike = is_new ? folded.emplace_back(Folded{event, {}}) : folded[place->second];
      alike.event.time = std::min(alike.event.time, event.time);
      if (is_new || alike.ranks.back() != rank) {
        alike.ranks.push_back(rank);
      }
    }
  }
  std::ranges::stable_sort(folded, {}, [](const Folded& alike) { return alike.event.time; });
  return folded;
}

// What has no place of its own, such as an exception or a crash, is put at the test's definition.
void add_part(Part::Type type, const TestEvent& at, const std::string& text) {
  const ::testing::TestInfo& test = *::testing::UnitTest::GetInstance()->current_test_info();
  const bool has_place = !at.place.empty();
  GTEST_MESSAGE_AT_(has_place ? at.place.c_str() : test.file(), has_place ? at.line : test.line(), text.c_str(), type);
}

void publish_properties(const std::vector<TestJournal>& journals) {
  std::map<std::string, std::vector<Folded>> by_key;
  for (const Folded& property : fold(journals, Kind::kProperty)) {
    by_key[property.event.place].push_back(property);
  }
  for (const auto& [key, values] : by_key) {
    for (const Folded& value : values) {
      for (const int rank : value.ranks) {
        ::testing::Test::RecordProperty(values.size() == 1 ? key : fmt::format("{}.rank{}", key, rank),
                                        value.event.text);
      }
    }
  }
}

void publish_report(report::Report report, std::vector<Folded>& failures, const std::vector<Folded>& skips) {
  TestEvent place;
  if (!report.findings.empty()) {
    const report::Finding& first = report.findings.front();
    ::testing::Test::RecordProperty("rankwise_cause", std::string(report::to_string(first.cause)));
    ::testing::Test::RecordProperty("rankwise_ranks", fmt::format("{}", first.ranks));
    ::testing::Test::RecordProperty("rankwise_summary", first.summary);
    const auto told = std::ranges::find_if(failures, [&](const Folded& failure) {
      return message_of(failure.event) == first.summary && std::ranges::includes(first.ranks, failure.ranks);
    });
    if (told != failures.end()) {
      place = told->event;
      failures.erase(told);
    }
  }
  for (const Folded& skip : skips) {
    report.notes.push_back(
        fmt::format("{} skipped the test: {}", report::describe_ranks(skip.ranks), message_of(skip.event)));
  }
  add_part(Part::kNonFatalFailure, place, report::render_text(report, false));
}

}  // namespace

void publish_results(const TestRun& run) {
  publish_properties(run.journals);
  std::vector<Folded> failures = fold(run.journals, Kind::kFailure);
  const std::vector<Folded> skips = fold(run.journals, Kind::kSkip);
  if (run.report.verdict != report::Verdict::kOk) {
    publish_report(run.report, failures, skips);
  }
  if (run.report.verdict != report::Verdict::kOk || !skips.empty()) {
    std::erase_if(failures, [](const Folded& failure) {
      return failure.event.place.empty() && failure::kind_of(failure.event.text) >= failure::RankError::Kind::kLostPeer;
    });
  }
  for (const auto& [event, ranks] : failures) {
    add_part(Part::kNonFatalFailure, event, fmt::format("On {}: {}", report::describe_ranks(ranks), message_of(event)));
  }
  if (!skips.empty() && !::testing::Test::HasFailure()) {
    const auto& [event, ranks] = skips.front();
    const std::string who =
        ranks.size() == run.journals.size() ? "" : fmt::format("On {}: ", report::describe_ranks(ranks));
    add_part(Part::kSkip, event, who + message_of(event));
  }
}

void skip_test(const std::string& reason) { add_part(Part::kSkip, {}, reason); }

}  // namespace rankwise::testing
