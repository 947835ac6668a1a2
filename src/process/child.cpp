#include "process/child.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <thread>

#include "base/descriptor.hpp"
#include "base/error.hpp"
#include "base/host.hpp"
#include "failure/blame/first_failure.hpp"
#include "process/interrupt.hpp"
#include "process/process_tree.hpp"
#include "process/program.hpp"
#include "process/sandbox/tracer.hpp"

namespace rankwise::process {
namespace {

pid_t start(std::vector<std::string> command, int output, const std::function<void()>& prepare = [] {}) {
  const pid_t child = ::fork();
  if (child < 0) {
    base::throw_errno("cannot start " + command[0]);
  }
  if (child == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::dup2(output, STDOUT_FILENO);
    try {
      prepare();
      exec_program(std::move(command));
    } catch (const std::exception& failure) {
      fmt::print(stderr, "rankwise: {}\n", failure.what());
      ::_exit(kCannotStart);
    }
  }
  return child;
}

}  // namespace

int run_child(std::vector<std::string> command, int output, const std::function<void()>& prepare) {
  const pid_t child = start(std::move(command), output, prepare);
  catch_interrupts();
  int status = 0;
  try {
    while (::waitpid(child, &status, WNOHANG) == 0) {
      throw_if_interrupted();
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
  } catch (const Interrupted&) {
    end_traced_or_kill(child);
    wait_for(child);
    throw;
  }
  base::remove_openmp_registration(child);
  return status;
}

report::Finding ending_of(int rank, int status, bool is_culprit) {
  return {.cause = WIFSIGNALED(status) ? report::Cause::kSignal : report::Cause::kExit,
          .ranks = is_culprit ? std::vector{rank} : std::vector<int>{},
          .summary = WIFSIGNALED(status)
                         ? fmt::format("rank {} was killed by {}", rank, failure::signal_name(WTERMSIG(status)))
                         : fmt::format("rank {} exited with {}", rank, WEXITSTATUS(status))};
}

std::string output_of(std::vector<std::string> command) {
  const std::string name = command[0];
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) {
    base::throw_errno("cannot start " + name);
  }
  const base::Descriptor reading(ends[0]);
  const pid_t child = start(std::move(command), base::Descriptor(ends[1]).get());
  std::string text;
  std::array<char, 4096> piece{};
  for (ssize_t count = 0; (count = ::read(reading.get(), piece.data(), piece.size())) > 0;) {
    text.append(piece.data(), static_cast<std::size_t>(count));
  }
  if (wait_for(child) != 0) {
    throw base::Error(name + " failed");
  }
  return text;
}

}  // namespace rankwise::process
