#include "failure/blame/first_failure.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <limits>
#include <map>

#include "failure/blame/backend_blame.hpp"
#include "failure/blame/rank_details.hpp"
#include "failure/blame/stall.hpp"

namespace rankwise::failure {
namespace {

using report::Cause;
using End = RankStatus::End;

constexpr double kNever = std::numeric_limits<double>::infinity();

// How surely a failure is the rank's own, surest first. A program may also react to a lost peer by exiting or aborting
// without a message.
enum class Certainty : std::uint8_t { kCrashed, kStillRunning, kSilent, kBrokenPipe };

struct Failure {
  const RankStatus* status = nullptr;
  Certainty certainty = Certainty::kCrashed;
  Cause cause = Cause::kNone;
  std::string summary;
  double time = kNever;
  bool is_timed = true;  // `time` is that of the failure itself, not of the exit that followed it.
};

std::optional<Failure> own_failure(const RankStatus& status) {
  if (has_finished(status) || is_victim(status)) {
    return std::nullopt;
  }
  const double ended = status.ended.value_or(kNever);
  if (!status.killed_for_memory.empty()) {
    return Failure{&status, Certainty::kCrashed, Cause::kMemory, "killed for memory: " + status.killed_for_memory,
                   ended};
  }
  if (const auto& error = status.error) {
    constexpr std::array kCauses{Cause::kException, Cause::kMemory, Cause::kMismatch};
    const bool still_running = status.end == End::kAlive && !error->time;
    return Failure{&status,
                   still_running ? Certainty::kStillRunning : Certainty::kCrashed,
                   kCauses.at(static_cast<size_t>(error->kind)),
                   error->text,
                   error->time.value_or(ended),
                   error->time.has_value()};
  }
  if (status.end == End::kSignalled) {
    const Certainty certainty = status.status == SIGABRT ? Certainty::kSilent : Certainty::kCrashed;
    return Failure{&status, status.status == SIGPIPE ? Certainty::kBrokenPipe : certainty, Cause::kSignal,
                   "killed by " + signal_name(status.status), ended};
  }
  if (status.end == End::kExited) {
    return Failure{&status, Certainty::kSilent, Cause::kExit, fmt::format("exited with status {}", status.status),
                   ended};
  }
  return std::nullopt;
}

std::vector<Failure> own_failures(const JobStatus& job) {
  std::vector<Failure> failures;
  for (const RankStatus& status : job.ranks) {
    if (const auto failure = own_failure(status)) {
      failures.push_back(*failure);
    }
  }
  std::ranges::stable_sort(failures, {}, [](const Failure& f) { return std::pair(f.certainty, f.time); });
  // A peer can notice a death slightly before the launcher does, but not this many seconds before.
  constexpr double kClearLead = 0.02;
  const auto silent = std::ranges::find(failures, Certainty::kSilent, &Failure::certainty);
  if (silent != failures.end() && failures[0].is_timed && failures[0].time != kNever &&
      silent->time + kClearLead < failures[0].time) {
    std::rotate(failures.begin(), silent, silent + 1);
  }
  return failures;
}

/// Equal for failures that differ only in the numbers of their messages, such as the rank's.
std::string grouping_key(const Failure& failure) {
  const RankStatus& status = *failure.status;
  if (status.error && status.killed_for_memory.empty()) {
    const std::string& where = status.error->where;
    return where + "\n" +
           (where.empty() ? without_digits(failure.summary) : failure.summary.substr(0, failure.summary.find(':')));
  }
  const bool has_output =
      failure.certainty == Certainty::kSilent && status.python_stack.empty() && !status.last_lines.empty();
  return fmt::format("{}\n{}\n{}", failure.cause == Cause::kMemory ? "" : failure.summary,
                     failure.certainty == Certainty::kSilent ? place_of(status) : "",
                     has_output ? without_digits(status.last_lines.back()) : "");
}

std::string describe_crash_at_exit(const RankStatus& status) {
  std::string text = "at exit, after the body of the test or the program had ended";
  const auto frame = std::ranges::find_if_not(status.native_stack, [](const std::string& each) {
    return mentions(each, {"(libc.", "(libstdc++.", "(libgcc_s.", "(ld-", "(no library)"});
  });
  const size_t opening = frame == status.native_stack.end() ? std::string::npos : frame->rfind(" (");
  return opening == std::string::npos
             ? text
             : fmt::format("{}, in the clean-up of {}", text,
                           frame->substr(opening + 2, frame->find(')', opening) - opening - 2));
}

report::Finding describe(const Failure& failure) {
  report::Finding finding{.cause = failure.cause, .summary = failure.summary};
  if (const auto& error = failure.status->error; error && !error->where.empty() && error->stack.empty()) {
    finding.details.push_back({"raised at", error->where});
  }
  if (failure.cause == Cause::kSignal && failure.status->was_exiting) {
    finding.details.push_back({"when", describe_crash_at_exit(*failure.status)});
  }
  add_stack_details(*failure.status, finding);
  return finding;
}

std::vector<report::Finding> merge_equal(const std::vector<Failure>& failures) {
  std::vector<report::Finding> findings;
  std::map<std::string, size_t> indices;
  for (const Failure& failure : failures) {
    const std::string key = grouping_key(failure);
    if (!indices.contains(key)) {
      if (!findings.empty() && failure.certainty >= Certainty::kSilent) {
        continue;
      }
      indices[key] = findings.size();
      findings.push_back(describe(failure));
    }
    std::vector<int>& ranks = findings[indices[key]].ranks;
    ranks.insert(std::ranges::upper_bound(ranks, failure.status->rank), failure.status->rank);
  }
  return findings;
}

/// Lists, under the first finding, the failures and victims that no finding names.
void add_consequences(const JobStatus& job, const std::vector<Failure>& failures,
                      std::vector<report::Finding>& findings) {
  std::vector<int> named;
  for (size_t i = 1; i < findings.size(); ++i) {
    named.insert(named.end(), findings[i].ranks.begin(), findings[i].ranks.end());
  }
  std::map<std::string, std::vector<int>> later;
  report::Finding& first = findings.front();
  const bool is_own = !failures.empty() && first.cause == failures.front().cause;
  for (const Failure& failure : failures) {
    const int rank = failure.status->rank;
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
  if (first.cause != Cause::kTransport) {
    add_victims(job, named, first);
  }
}

// A rank that calls a barrier while cleaning up after an exception disagrees with its peers, but the exception came
// first.
report::Finding describe_cleanup(const CallFault& fault) {
  report::Finding finding{.cause = Cause::kException, .ranks = fault.finding.ranks, .summary = fault.handling->text};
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

std::vector<report::Finding> first_failure(const JobStatus& reported) {
  const JobStatus job = with_backend_errors(reported);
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
    findings = merge_equal(failures);
  }
  add_consequences(job, failures, findings);
  return findings;
}

}  // namespace rankwise::failure
