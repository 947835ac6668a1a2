#pragma once

#include <exception>

namespace rankwise {

/// The user asked the command to stop. Thrown so that destructors end processes and remove temporary files.
struct Interrupted : std::exception {
  explicit Interrupted(int number) : signal(number) {}
  [[nodiscard]] const char* what() const noexcept override { return "interrupted"; }

  int signal;
};

/// Makes SIGINT, SIGTERM and SIGHUP set a flag, except that SIGHUP stays ignored under nohup. Ignores SIGPIPE and
/// SIGXFSZ, so that a failed write is an error that can be reported.
void catch_interrupts();

/// How many of those signals have arrived.
int interrupts_received();

/// Throws Interrupted if one of those signals has arrived.
void throw_if_interrupted();

}  // namespace rankwise
