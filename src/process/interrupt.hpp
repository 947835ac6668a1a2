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

/// For a caller with a life of its own: at its end, undoes a later catch_interrupts and forgets what has arrived.
class CallersSignals {
 public:
  CallersSignals();
  ~CallersSignals() { restore(); }
  CallersSignals(const CallersSignals&) = delete;
  CallersSignals& operator=(const CallersSignals&) = delete;

  /// Does that now, as a fork must that never reaches the destructor.
  void restore() const;

 private:
  std::map<int, struct sigaction> actions_;
};

/// How many of those signals have arrived.
int interrupts_received();

/// Throws Interrupted if one of those signals has arrived.
void throw_if_interrupted();

}  // namespace rankwise::process
