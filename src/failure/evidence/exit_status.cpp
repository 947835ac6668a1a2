#include "failure/evidence/exit_status.hpp"

#include <fmt/format.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "failure/blame/first_failure.hpp"
#include "failure/blame/stack_dump.hpp"
#include "failure/blame/traceback.hpp"

namespace rankwise::failure {
namespace {

constexpr size_t kKeptLines = 8;
constexpr size_t kRecentLines = 20;

// Parses what the C++ runtime prints before it aborts. LibTorch's errors add a line that says where they were raised.
std::optional<RankError> uncaught_exception_in(const std::vector<std::string>& lines) {
  const auto after = [](const std::string& line, std::string_view words) {
    const size_t at = line.find(words);
    return at == std::string::npos ? "" : line.substr(at + words.size());
  };
  for (size_t i = lines.size(); i-- > 1;) {
    const std::string quoted = after(lines[i - 1], "terminate called after throwing an instance of '");
    if (const std::string what = after(lines[i], "what():  "); !quoted.empty() && !what.empty()) {
      const std::string text = quoted.substr(0, quoted.find('\'')) + ": " + what;
      const std::string place =
          i + 1 < lines.size() ? after(after(lines[i + 1], "Exception raised from "), " at ") : "";
      return RankError{.kind = kind_of(text), .text = text, .where = place.substr(0, place.find(" (most recent"))};
    }
  }
  return std::nullopt;
}

std::optional<RankError> error_in(const std::vector<std::string>& lines, const RankExit& exit) {
  // Python exits with 1 on an uncaught exception. After any other end, only a recent traceback is evidence.
  const std::optional<Traceback> traceback = last_traceback(lines);
  const bool is_recent = traceback && (exit.exit_code == 1 || traceback->lines_after <= kRecentLines);
  // Tearing down a process group after an exception often aborts; other signals are failures in their own right.
  if (!exit.ended_by_launcher && exit.signal != 0 && exit.signal != SIGABRT) {
    return std::nullopt;
  }
  if (is_recent) {
    return traceback->error;
  }
  // A backend's own threads, and C++ programs, report a lost peer with no Python traceback.
  const auto report =
      std::ranges::find_if(lines, [](const std::string& line) { return kind_of(line) >= RankError::Kind::kLostPeer; });
  if (report != lines.end() && !exit.ended_by_launcher) {
    return RankError{.kind = kind_of(*report), .text = *report};
  }
  return exit.signal == SIGABRT ? uncaught_exception_in(lines) : std::nullopt;
}

// The stack that a program printed through its own faulthandler, if that was for the signal which killed it.
std::vector<std::string> crash_stack_in(const std::vector<std::string>& lines, const RankExit& exit) {
  const std::vector<StackDump> dumps = stack_dumps(lines);
  const bool is_of_this_end = !dumps.empty() && exit.signal != 0 && dumps.back().fatal_signal == exit.signal;
  return is_of_this_end ? relevant_stack(dumps.back()) : std::vector<std::string>{};
}

}  // namespace

RankStatus status_of_exit(const RankExit& exit) {
  using End = RankStatus::End;
  const std::vector<std::string> lines = clean_lines(exit.log_tail);
  return {.rank = exit.rank,
          .end = exit.ended_by_launcher ? End::kAlive : (exit.signal != 0 ? End::kSignalled : End::kExited),
          .status = exit.signal != 0 ? exit.signal : exit.exit_code,
          .ended = exit.seconds,
          .error = error_in(lines, exit),
          .python_stack = crash_stack_in(lines, exit),
          .last_lines = {lines.end() - static_cast<std::ptrdiff_t>(std::min(lines.size(), kKeptLines)), lines.end()}};
}

void RankExit::set_wait_status(int status) {
  exit_code = WIFEXITED(status) ? WEXITSTATUS(status) : 0;
  signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
}

report::Finding exit_finding(int rank, int status, bool is_culprit) {
  return {.cause = WIFSIGNALED(status) ? report::Cause::kSignal : report::Cause::kExit,
          .ranks = is_culprit ? std::vector{rank} : std::vector<int>{},
          .summary = WIFSIGNALED(status) ? fmt::format("rank {} was killed by {}", rank, signal_name(WTERMSIG(status)))
                                         : fmt::format("rank {} exited with {}", rank, WEXITSTATUS(status))};
}

}  // namespace rankwise::failure
