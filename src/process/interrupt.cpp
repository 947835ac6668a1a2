#include "process/interrupt.hpp"

#include <atomic>
#include <initializer_list>

namespace rankwise::process {
namespace {

std::atomic<int> received_signal{0};
std::atomic<int> received_count{0};

void note_signal(int number) {
  received_signal = number;
  ++received_count;
}

}  // namespace

void catch_interrupts() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action = {};
    sigaction(number, nullptr, &action);
    if (number == SIGHUP && action.sa_handler == SIG_IGN) {
      continue;
    }
    action = {};
    action.sa_handler = note_signal;
    action.sa_flags = SA_RESTART;
    sigaction(number, &action, nullptr);
  }
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

CallersSignals::CallersSignals() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGXFSZ}) {
    sigaction(number, nullptr, &actions_[number]);
  }
}

void CallersSignals::restore() const {
  for (const auto& [number, action] : actions_) {
    sigaction(number, &action, nullptr);
  }
  received_signal = 0;
  received_count = 0;
}

int interrupts_received() { return received_count; }

void throw_if_interrupted() {
  if (const int number = received_signal; number != 0) {
    throw Interrupted(number);
  }
}

}  // namespace rankwise::process
