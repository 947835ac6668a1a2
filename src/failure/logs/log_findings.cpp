#include "failure/logs/log_findings.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <csignal>
#include <map>
#include <set>
#include <utility>

#include "failure/blame/first_failure.hpp"
#include "failure/logs/line_grammar.hpp"
#include "failure/logs/log_story.hpp"
#include "failure/logs/not_close.hpp"

namespace rankwise::failure {
namespace {

using enum Meaning;

constexpr size_t kLongestSummary = 280;
constexpr size_t kMostAttempts = 16;

// A launcher that reports a failure for the second time, or a rank that is listed again, belongs to a later attempt.
std::vector<Facts> split_attempts(Facts facts, const std::vector<LogFile>& files) {
  std::map<int, std::vector<Facts>> by_folder;
  std::map<std::pair<size_t, std::int64_t>, std::int64_t> reported;
  std::set<std::pair<int, int>> listed;
  std::set<std::int64_t> cuts;
  std::int64_t last_listed = 0;
  for (const Fact& fact : facts) {
    if (fact.meaning == kFirstEnded && fact.writer >= 0) {
      std::int64_t& earlier = reported[{fact.who.host, fact.writer}];
      cuts.insert(std::exchange(earlier, fact.place.order));
    } else if (fact.meaning == kListed) {
      if (!listed.emplace(fact.place.file, fact.who.rank).second) {
        cuts.insert(last_listed + 1);
        listed = {{fact.place.file, fact.who.rank}};
      }
      last_listed = fact.place.order;
    }
  }
  cuts.erase(0);
  const std::vector<std::int64_t> ends(cuts.begin(), cuts.end());
  for (Fact& fact : facts) {
    const auto index = static_cast<size_t>(std::ranges::lower_bound(ends, fact.place.order) - ends.begin());
    std::vector<Facts>& attempts = by_folder[files.at(fact.place.file).attempt];
    if (index < kMostAttempts) {
      attempts.resize(std::max(attempts.size(), index + 1));
      attempts[index].push_back(std::move(fact));
    }
  }
  std::vector<Facts> all;
  for (auto& [folder, attempts] : by_folder) {
    std::ranges::move(attempts, std::back_inserter(all));
  }
  all.resize(std::min(all.size(), kMostAttempts));
  return all;
}

const Fact* first_with(const Facts& facts, Meaning meaning) {
  const auto found = std::ranges::find(facts, meaning, &Fact::meaning);
  return found == facts.end() ? nullptr : &*found;
}

// An excerpt that opens with the launcher's clearing up has lost whatever the ranks said.
bool is_excerpt(const Facts& facts, const std::vector<LogFile>& files) {
  constexpr std::int64_t kFirstLines = 3;
  const bool has_one_file = files.size() == 1;
  return std::ranges::any_of(facts,
                             [&](const Fact& fact) {
                               const bool clears_up =
                                   fact.meaning == kStopped || fact.meaning == kFirstEnded || fact.meaning == kListed;
                               return files.at(fact.place.file).is_excerpt ||
                                      (has_one_file && clears_up && fact.place.line <= kFirstLines);
                             }) ||
         (first_with(facts, kListed) != nullptr && first_with(facts, kFirstEnded) == nullptr &&
          first_with(facts, kComplaint) == nullptr);
}

void advise(report::Finding& finding, const Fact* origin) {
  const auto has = [&](const char* label) {
    return std::ranges::count(finding.details, label, &report::Detail::label) > 0;
  };
  const auto add = [&](const char* label, const char* text) { finding.details.push_back({label, text}); };
  if (finding.cause == report::Cause::kSignal && origin != nullptr &&
      (origin->status == -SIGKILL || origin->status == 128 + SIGKILL)) {
    add("missing", "who sent the signal is not in this log. Most often it is the kernel, for memory: see dmesg");
  } else if ((finding.cause == report::Cause::kSignal || finding.cause == report::Cause::kExit) && !has("stack")) {
    add("missing", finding.cause == report::Cause::kSignal
                       ? "what led to the crash is not in this log. Collect the rank's own output with "
                         "PYTHONFAULTHANDLER=1, or repeat it under rankwise run"
                       : "why it left is not in this log. rankwise run shows where a rank calls exit");
  } else if (finding.cause == report::Cause::kHang && !has("stack")) {
    add("missing",
        "where it was stuck is not in this log. rankwise run --hang-timeout SECONDS shows every rank's stack");
  } else if (finding.cause == report::Cause::kCollective && finding.ranks.empty()) {
    add("missing", "which rank differs is not in this log. rankwise run --watch compares all ranks' calls");
  } else if (finding.cause == report::Cause::kUnknown) {
    add("missing",
        "the first failure is not in this log. Collect the whole output of every rank and host (torchrun "
        "--tee 3 --log-dir DIR) and the kernel's (dmesg), or repeat it under rankwise run");
  }
}

void read_comparison(report::Finding& finding, const Fact& origin) {
  const NotClose reading = read_not_close(fmt::format("{}\n{}", origin.text, fmt::join(origin.message, "\n")));
  finding.cause = reading.contradicts_itself ? report::Cause::kRace : finding.cause;
  finding.details.insert(finding.details.begin(), reading.details.begin(), reading.details.end());
  // The test's own words follow the figures.
  const auto figures = std::ranges::find_if(
      origin.message, [](const std::string& line) { return line.starts_with("Greatest relative difference"); });
  if (origin.message.end() - figures == 2) {
    finding.summary += " " + origin.message.back();
  }
}

// What is left when no rank is known to have failed.
std::optional<report::Finding> last_resort(const Facts& facts, const Fact*& origin) {
  for (const Meaning meaning : {kCancelled, kComplaint, kWaitedIn, kEnded, kFirstEnded, kListed, kTaskEnded, kFailed}) {
    for (const Fact& fact : facts) {
      if (fact.meaning != meaning || (fact.text.empty() && fact.status == 0)) {
        continue;
      }
      origin = &fact;
      if (meaning == kComplaint && fact.weight == Fact::Weight::kLauncher) {
        return report::Finding{.cause = report::Cause::kException, .summary = "in the launcher: " + fact.text};
      }
      if (meaning == kWaitedIn) {
        return report::Finding{.cause = report::Cause::kHang, .summary = "a collective timed out: " + fact.text};
      }
      return report::Finding{
          .cause = report::Cause::kUnknown,
          .summary = fact.text.empty() ? fmt::format("a process ended with status {}", fact.status) : fact.text};
    }
  }
  return std::nullopt;
}

void name_outside_cause(report::Finding& finding, const Facts& facts, const Fact*& origin) {
  const Fact* cancelled = first_with(facts, kCancelled);
  const auto error = std::ranges::find(facts, kComplaint, &Fact::meaning);
  if (cancelled != nullptr && (error == facts.end() || error->place.order > cancelled->place.order)) {
    const auto reason = std::ranges::find_if(facts, [](const Fact& fact) {
      return fact.meaning == kCancelled && fact.text.find(" DUE TO ") != std::string::npos;
    });
    origin = reason != facts.end() ? &*reason : cancelled;
    finding = {.cause = report::Cause::kUnknown, .summary = "the job was ended from outside: " + origin->text};
    finding.details.push_back({"missing",
                               "no rank reports a failure before that. Whether the job was stuck or only "
                               "slow is not in this log; rankwise run --hang-timeout SECONDS tells"});
  }
}

std::vector<report::Finding> explain_attempt(const Facts& facts, const std::vector<LogFile>& files) {
  const LogStory story = tell_story(facts, is_excerpt(facts, files));
  std::vector<report::Finding> findings = first_failure(story.job);
  const Fact* fallback = nullptr;
  if (const auto finding = last_resort(facts, fallback);
      finding && (findings.empty() || findings[0].summary == "the ranks were ended from outside")) {
    findings = {*finding};
  }
  for (report::Finding& finding : findings) {
    const Fact* origin = nullptr;
    for (const int rank : finding.ranks) {
      const auto found = story.origins.find(rank);
      if (found != story.origins.end() && (origin == nullptr || (found->second->text == finding.summary &&
                                                                 (origin->text != finding.summary ||
                                                                  found->second->place.order < origin->place.order)))) {
        origin = found->second;
      }
    }
    origin = origin != nullptr ? origin : fallback;
    if (const auto unnamed = std::erase_if(finding.ranks, [](int rank) { return rank < 0; });
        unnamed > 0 && (!finding.ranks.empty() || unnamed > 1)) {
      finding.details.push_back(
          {"alike", fmt::format("{} processes fail in this way; the log gives no rank for {} of them",
                                finding.ranks.size() + unnamed, unnamed)});
    }
    if (finding.cause == report::Cause::kMismatch && origin != nullptr) {
      read_comparison(finding, *origin);
    } else if (finding.cause == report::Cause::kException && origin != nullptr && finding.summary.ends_with(':') &&
               !origin->message.empty()) {
      finding.summary += " " + origin->message.front();
    } else if (finding.cause == report::Cause::kUnknown) {
      name_outside_cause(finding, facts, origin);
    }
    if (std::ranges::count(finding.details, "missing", &report::Detail::label) == 0) {
      advise(finding, origin);
    }
    for (const Fact& fact : facts) {
      if (fact.meaning == kAside && std::ranges::count(finding.details, fact.text, &report::Detail::text) == 0) {
        finding.details.push_back({"aside", fact.text});
      }
    }
    finding.summary = clipped(finding.summary, kLongestSummary);
    if (origin != nullptr) {
      finding.log_file = files.at(origin->place.file).name;
      finding.log_line = origin->place.line;
    }
  }
  return findings;
}

}  // namespace

std::vector<report::Finding> findings_in(Facts facts, const std::vector<LogFile>& files, bool has_failed) {
  std::ranges::stable_sort(facts, {}, [](const Fact& fact) { return fact.place.order; });
  std::vector<report::Finding> findings;
  for (const Facts& attempt : split_attempts(std::move(facts), files)) {
    for (report::Finding& finding : explain_attempt(attempt, files)) {
      const bool is_repeat = std::ranges::any_of(findings, [&](const report::Finding& earlier) {
        return finding.cause == report::Cause::kUnknown ||
               (earlier.summary == finding.summary && earlier.ranks == finding.ranks);
      });
      if (!is_repeat) {
        findings.push_back(std::move(finding));
      }
    }
  }
  if (findings.empty() && has_failed) {
    advise(findings.emplace_back(
               report::Finding{.cause = report::Cause::kUnknown, .summary = "the test is reported as failed"}),
           nullptr);
  }
  return findings;
}

}  // namespace rankwise::failure
