#pragma once

#include <unistd.h>

#include <functional>
#include <string>
#include <vector>

// Starting one child process. The supervisor starts each rank with the same set_up_child and exec functions.
namespace rankwise::process {

/// The exit status of a child whose program could not be started, as in a shell.
inline constexpr int kCannotStart = 127;

/// Makes a freshly forked child die with its parent, and redirects its standard output and error.
void set_up_child(int output, int errors);

/// Replaces the calling process by `command`, which is looked for on PATH. Returns errno if that fails.
int exec_program(std::vector<std::string> command);

/// As exec_program, after unblocking all signals and undoing `catch_interrupts`, since both would outlast exec.
int exec_with_default_signals(std::vector<std::string> command);

struct ChildOptions {
  int output = STDOUT_FILENO;
  int errors = STDERR_FILENO;
  /// Runs in the child before the command. If it throws, the child prints why and exits with kCannotStart.
  std::function<void()> prepare{};
};

/// Starts `command` in a child that dies with the caller.
pid_t start_child(const std::vector<std::string>& command, const ChildOptions& options);

/// Starts `command` and returns its wait status. From then on interrupts are caught: one that arrives kills the child
/// and is thrown as Interrupted.
int run_child(const std::vector<std::string>& command, int output, const std::function<void()>& prepare = {});

/// What a short-lived process prints. Throws Error unless it exits with 0.
std::string output_of(const std::vector<std::string>& command);

}  // namespace rankwise::process
