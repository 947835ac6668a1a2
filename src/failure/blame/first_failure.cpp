#include "failure/blame/first_failure.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <csignal>
#include <limits>
#include <map>

#include "failure/blame/account.hpp"
#include "failure/blame/backend_error_parser.hpp"
#include "failure/blame/stall.hpp"

namespace rankwise::failure {
namespace {

using End = RankStatus::End;

constexpr double kNever = std::numeric_limits<double>::infinity();

// How surely a failure is the rank's own. A silent exit or abort is also how a program may react to a lost peer.
enum class Evidence : std::uint8_t { kCrashed, kLingered, kSilent, kBrokenPipe };

struct Failure {
  const RankStatus* story = nullptr;
  Evidence evidence = Evidence::kCrashed;
  report::Cause cause = report::Cause::kNone;
  std::string summary;
  double time = kNever;
  bool is_timed = false;  // `time` is that of the failure itself, not of the exit that followed it.
};

std::optional<Failure> own_failure(const RankStatus& story) {
  if (has_finished(story) || is_victim(story)) {
    return std::nullopt;
  }
  const double ended = story.ended.value_or(kNever);
  if (!story.killed_for_memory.empty()) {
    return Failure{
        &story, Evidence::kCrashed, report::Cause::kMemory, "killed for memory: " + story.killed_for_memory, ended,
        true};
  }
  if (const auto& error = story.error) {
    constexpr std::array kCauses{report::Cause::kException, report::Cause::kMemory, report::Cause::kMismatch};
    const bool lingered = story.end == End::kAlive && !error->time;
    return Failure{&story,
                   lingered ? Evidence::kLingered : Evidence::kCrashed,
                   kCauses.at(static_cast<size_t>(error->kind)),
                   error->text,
                   error->time.value_or(ended),
                   error->time.has_value()};
  }
  if (story.end == End::kSignalled) {
    const Evidence evidence = story.status == SIGABRT ? Evidence::kSilent : Evidence::kCrashed;
    return Failure{&story,
                   story.status == SIGPIPE ? Evidence::kBrokenPipe : evidence,
                   report::Cause::kSignal,
                   "killed by " + signal_name(story.status),
                   ended,
                   true};
  }
  if (story.end == End::kExited) {
    return Failure{
        &story, Evidence::kSilent, report::Cause::kExit, fmt::format("exited with status {}", story.status), ended,
        true};
  }
  return std::nullopt;
}

std::vector<Failure> own_failures(const JobStatus& job) {
  std::vector<Failure> failures;
  for (const RankStatus& story : job.ranks) {
    if (const auto failure = own_failure(story)) {
      failures.push_back(*failure);
    }
  }
  std::ranges::stable_sort(failures, {}, [](const Failure& f) { return std::pair(f.evidence, f.time); });
  // A peer can notice a death a moment before the launcher does, but not by this much.
  constexpr double kClearLead = 0.02;
  const auto silent = std::ranges::find(failures, Evidence::kSilent, &Failure::evidence);
  if (silent != failures.end() && failures[0].is_timed && failures[0].time != kNever &&
      silent->time + kClearLead < failures[0].time) {
    std::rotate(failures.begin(), silent, silent + 1);
  }
  return failures;
}

std::string without_digits(std::string text) {
  std::erase_if(text, [](unsigned char c) { return std::isdigit(c) != 0; });
  return text;
}

/// Equal for failures that differ only in the numbers of their messages, such as the rank's.
std::string likeness_of(const Failure& failure) {
  const RankStatus& story = *failure.story;
  if (story.error && story.killed_for_memory.empty()) {
    const std::string& where = story.error->where;
    return where + "\n" +
           (where.empty() ? without_digits(failure.summary) : failure.summary.substr(0, failure.summary.find(':')));
  }
  const bool has_words =
      failure.evidence == Evidence::kSilent && story.python_stack.empty() && !story.last_lines.empty();
  return fmt::format("{}\n{}\n{}", failure.cause == report::Cause::kMemory ? "" : failure.summary,
                     failure.evidence == Evidence::kSilent ? place_of(story) : "",
                     has_words ? without_digits(story.last_lines.back()) : "");
}

report::Finding describe(const Failure& failure) {
  report::Finding finding{.cause = failure.cause, .summary = failure.summary};
  if (const auto& error = failure.story->error; error && !error->where.empty() && error->stack.empty()) {
    finding.details.push_back({"raised at", error->where});
  }
  add_whereabouts(*failure.story, finding);
  return finding;
}

std::vector<report::Finding> fold(const std::vector<Failure>& failures) {
  std::vector<report::Finding> findings;
  std::map<std::string, size_t> places;
  for (const Failure& failure : failures) {
    const std::string likeness = likeness_of(failure);
    if (!places.contains(likeness)) {
      if (!findings.empty() && failure.evidence >= Evidence::kSilent) {
        continue;
      }
      places[likeness] = findings.size();
      findings.push_back(describe(failure));
    }
    std::vector<int>& ranks = findings[places[likeness]].ranks;
    ranks.insert(std::ranges::upper_bound(ranks, failure.story->rank), failure.story->rank);
  }
  return findings;
}

/// Lists under the first finding whatever no finding names.
void add_aftermath(const JobStatus& job, const std::vector<Failure>& failures, std::vector<report::Finding>& findings) {
  std::vector<int> named;
  for (size_t i = 1; i < findings.size(); ++i) {
    named.insert(named.end(), findings[i].ranks.begin(), findings[i].ranks.end());
  }
  std::map<std::string, std::vector<int>> later;
  report::Finding& first = findings.front();
  const bool is_own = !failures.empty() && first.cause == failures.front().cause;
  for (const Failure& failure : failures) {
    const int rank = failure.story->rank;
    if (std::ranges::count(named, rank) == 0 && (!is_own || std::ranges::count(first.ranks, rank) == 0)) {
      later[failure.summary].push_back(rank);
      named.push_back(rank);
    }
  }
  constexpr size_t kMostFolded = 2;
  size_t shown = 0;
  for (const auto& [summary, ranks] : later) {
    if (shown++ < kMostFolded) {
      first.details.push_back({"then", report::describe_ranks(ranks) + ": " + summary});
    }
  }
  if (first.cause != report::Cause::kTransport) {
    add_victims(job, named, first);
  }
}

// A rank that calls a barrier while it cleans up after an exception disagrees with its peers, but that came second.
report::Finding describe_cleanup(const CallFault& fault) {
  report::Finding finding{
      .cause = report::Cause::kException, .ranks = fault.finding.ranks, .summary = fault.handling->text};
  if (!fault.handling->where.empty()) {
    finding.details.push_back({"raised at", fault.handling->where});
  }
  finding.details.push_back({"then", fault.finding.summary});
  return finding;
}

}  // namespace

std::string signal_name(int number) {
  static const std::map<int, std::string> kNames = {
      {SIGABRT, "SIGABRT"}, {SIGALRM, "SIGALRM"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},   {SIGHUP, "SIGHUP"},
      {SIGILL, "SIGILL"},   {SIGINT, "SIGINT"},   {SIGKILL, "SIGKILL"}, {SIGPIPE, "SIGPIPE"}, {SIGQUIT, "SIGQUIT"},
      {SIGSEGV, "SIGSEGV"}, {SIGSYS, "SIGSYS"},   {SIGTERM, "SIGTERM"}, {SIGTRAP, "SIGTRAP"}, {SIGUSR1, "SIGUSR1"},
      {SIGUSR2, "SIGUSR2"}, {SIGXCPU, "SIGXCPU"}, {SIGXFSZ, "SIGXFSZ"}};
  const auto found = kNames.find(number);
  return found != kNames.end() ? found->second : fmt::format("signal {}", number);
}

std::vector<report::Finding> first_failure(const JobStatus& told) {
  const JobStatus job = with_testimony(told);
  const std::vector<Failure> failures = own_failures(job);
  std::vector<report::Finding> findings;
  const bool fault_leads = job.fault && std::ranges::none_of(failures, [&](const Failure& failure) {
                             return failure.is_timed && job.fault->time && failure.time < *job.fault->time;
                           });
  if (fault_leads) {
    findings = {job.fault->handling ? describe_cleanup(*job.fault) : job.fault->finding};
  } else if (failures.empty()) {
    const std::optional<report::Finding> stall = explain_stall(job);
    return stall ? std::vector{*stall} : findings;
  } else {
    findings = fold(failures);
  }
  add_aftermath(job, failures, findings);
  return findings;
}

}  // namespace rankwise::failure
