#pragma once

#include <csignal>
#include <exception>
#include <map>

namespace rankwise::process {

/// The user asked the command to stop. Thrown so that destructors end processes and remove temporary files.
struct Interrupted : std::exception {
  explicit Interrupted(int number) : signal(number) {}
  [[nodiscard]] const char* what() const noexcept override { return "interrupted"; }

  int signal;
};

/// Makes SIGINT, SIGTERM and SIGHUP set a flag, except that SIGHUP stays ignored under nohup. Ignores SIGPIPE and
/// SIGXFSZ, so that a failed write is an error that can be reported.
void catch_interrupts();

/// For a host program with signal handlers of its own, such as a test runner. The destructor undoes any later
/// catch_interrupts and forgets the signals that have arrived.
class CallersSignals {
 public:
  CallersSignals();
  ~CallersSignals() { restore(); }
  CallersSignals(const CallersSignals&) = delete;
  CallersSignals& operator=(const CallersSignals&) = delete;

  /// Restores the handlers before the destructor would.
  void restore() const;

 private:
  std::map<int, struct sigaction> actions_;
};

/// How many signals have arrived since catch_interrupts.
int interrupts_received();

/// Throws Interrupted if a signal has arrived since catch_interrupts.
void throw_if_interrupted();

}  // namespace rankwise::process
