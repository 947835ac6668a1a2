#include "blame/first_failure.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <cstddef>
#include <map>

#include "blame/traceback.hpp"

namespace rankwise {
namespace {

constexpr size_t kShownLines = 8;
constexpr size_t kRecentLines = 20;

// The kinds of culprit come first, in the order of how strong the evidence against them is.
enum class Role { kCrashed, kLingered, kExited, kLeftEarly, kFinished, kLostPeer, kKilled };

struct Suspect {
  const RankExit* exit = nullptr;
  Role role = Role::kKilled;
  Failure failure{};
};

std::string signal_name(int number) {
  static const std::map<int, std::string> kNames = {
      {SIGABRT, "SIGABRT"}, {SIGALRM, "SIGALRM"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},   {SIGHUP, "SIGHUP"},
      {SIGILL, "SIGILL"},   {SIGINT, "SIGINT"},   {SIGKILL, "SIGKILL"}, {SIGPIPE, "SIGPIPE"}, {SIGQUIT, "SIGQUIT"},
      {SIGSEGV, "SIGSEGV"}, {SIGSYS, "SIGSYS"},   {SIGTERM, "SIGTERM"}, {SIGTRAP, "SIGTRAP"}, {SIGUSR1, "SIGUSR1"},
      {SIGUSR2, "SIGUSR2"}, {SIGXCPU, "SIGXCPU"}, {SIGXFSZ, "SIGXFSZ"}};
  const auto found = kNames.find(number);
  return found != kNames.end() ? found->second : fmt::format("signal {}", number);
}

Suspect examine(const RankExit& exit) {
  const std::vector<std::string> lines = clean_lines(exit.log_tail);
  const std::vector<std::string> shown(lines.end() - static_cast<std::ptrdiff_t>(std::min(lines.size(), kShownLines)),
                                       lines.end());
  const auto as = [&](Role role, const std::string& cause, const std::string& summary, const std::string& where = "") {
    return Suspect{&exit, role, {.cause = cause, .summary = summary, .where = where, .log_lines = shown}};
  };
  if (!exit.ended_by_launcher && exit.exit_code == 0 && exit.signal == 0) {
    return as(Role::kFinished, "exit", "exited with status 0 while other ranks still needed it");
  }

  // Python exits with 1 on an uncaught exception. After any other end, only a recent traceback is evidence.
  std::optional<Traceback> traceback = last_traceback(lines);
  if (traceback && exit.exit_code != 1 && traceback->lines_after > kRecentLines) {
    traceback.reset();
  }
  // Tearing down a process group after an exception often aborts; other signals are failures in their own right.
  if (!exit.ended_by_launcher && exit.signal != 0 && exit.signal != SIGABRT) {
    return as(Role::kCrashed, "signal", "killed by " + signal_name(exit.signal));
  }
  if (traceback) {
    const Role own = exit.ended_by_launcher ? Role::kLingered : Role::kCrashed;
    return as(traceback->lost_peer ? Role::kLostPeer : own, "exception", traceback->exception, traceback->where);
  }
  if (exit.ended_by_launcher) {
    return as(Role::kKilled, "hang", "did not answer before the other ranks timed out");
  }
  // A backend's own threads, and C++ programs, report a lost peer with no Python traceback.
  if (const auto report = std::ranges::find_if(lines, reports_lost_peer); report != lines.end()) {
    return as(Role::kLostPeer, "exception", *report);
  }
  return exit.signal != 0 ? as(Role::kCrashed, "signal", "killed by " + signal_name(exit.signal))
                          : as(Role::kExited, "exit", fmt::format("exited with status {}", exit.exit_code));
}

Failure accuse(const Suspect& culprit, const std::vector<Suspect>& suspects) {
  Failure failure = culprit.failure;
  for (const Suspect& other : suspects) {
    if (other.role != Role::kFinished && other.failure.summary == failure.summary &&
        other.failure.where == failure.where) {
      failure.ranks.push_back(other.exit->rank);
    } else if (other.role == Role::kLostPeer || other.role == Role::kKilled) {
      failure.victims.push_back(other.exit->rank);
    }
  }
  std::ranges::sort(failure.ranks);
  std::ranges::sort(failure.victims);
  return failure;
}

Failure accuse_nobody(Failure failure, const std::vector<Suspect>& suspects) {
  for (const Suspect& suspect : suspects) {
    if (suspect.role == Role::kLostPeer) {
      failure.victims.push_back(suspect.exit->rank);
    }
  }
  std::ranges::sort(failure.victims);
  return failure;
}

}  // namespace

std::optional<Failure> first_failure(const JobResult& result) {
  if (result.ended_on_request) {
    return std::nullopt;
  }
  if (result.ranks.empty() && !result.error.empty()) {
    return Failure{.cause = "unknown", .summary = result.error};
  }
  std::vector<Suspect> suspects;
  suspects.reserve(result.ranks.size());
  for (const RankExit& exit : result.ranks) {
    suspects.push_back(examine(exit));
  }
  if (std::ranges::all_of(suspects, [](const Suspect& suspect) { return suspect.role == Role::kFinished; })) {
    return std::nullopt;
  }
  std::ranges::stable_sort(suspects, {}, [](const Suspect& suspect) { return suspect.exit->seconds; });

  // Exit times do not tell who left first: a rank closes its connections long before its interpreter has shut down.
  const auto victim = std::ranges::find(suspects, Role::kLostPeer, &Suspect::role);
  for (Suspect& suspect : suspects) {
    if (victim != suspects.end() && suspect.role == Role::kFinished) {
      suspect.role = Role::kLeftEarly;
    }
  }
  if (const auto culprit = std::ranges::min_element(suspects, {}, &Suspect::role); culprit->role < Role::kFinished) {
    return accuse(*culprit, suspects);
  }
  if (victim == suspects.end()) {
    return Failure{.cause = result.hung ? "hang" : "unknown",
                   .summary = result.hung ? "no rank printed or computed anything until the hang timeout"
                                          : "the launcher ended the ranks",
                   .log_lines = std::ranges::find(suspects, Role::kKilled, &Suspect::role)->failure.log_lines};
  }
  // Of several silent ranks, any may just have had longer to wait.
  const bool timed_out = reports_timeout(victim->failure.summary);
  if (timed_out && std::ranges::count(suspects, Role::kKilled, &Suspect::role) == 1) {
    return accuse(*std::ranges::find(suspects, Role::kKilled, &Suspect::role), suspects);
  }
  Failure failure = victim->failure;
  failure.cause = timed_out || result.hung ? "hang" : "unknown";
  return accuse_nobody(failure, suspects);
}

}  // namespace rankwise
