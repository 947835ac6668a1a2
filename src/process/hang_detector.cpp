#include "process/hang_detector.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <utility>
#include <vector>

#include "process/process_facts.hpp"
#include "process/process_tree.hpp"

namespace rankwise::process {
namespace {

// Not zero, because the heartbeat threads of a blocked rank still run.
constexpr double kIdleShare = 0.03;
// A loop that sleeps for a millisecond between two looks at a file or a store uses less than this.
constexpr double kPollingShare = 0.15;

struct Thread {
  pid_t id = 0;
  clock_t ticks = 0;
  bool only_serves = false;
};

std::vector<Thread> threads_of(pid_t pid) {
  constexpr int kFieldsBeforeTimes = 11;
  std::vector<Thread> threads;
  std::error_code gone;
  for (std::filesystem::directory_iterator thread(fmt::format("/proc/{}/task", pid), gone), end; !gone && thread != end;
       thread.increment(gone)) {
    std::string line;
    std::getline(std::ifstream(thread->path() / "stat"), line);
    std::istringstream fields(line.substr(line.rfind(')') + 1));
    std::string skipped;
    for (int i = 0; i < kFieldsBeforeTimes; ++i) {
      fields >> skipped;
    }
    clock_t user = 0;
    clock_t system = 0;
    fields >> user >> system;
    // TensorPipe, which carries RPC, polls whether or not anything is sent. The store's server answers those who poll.
    const bool only_serves = std::ranges::any_of(std::array{"(TP_SHM_reactor)", "(TP_IBV_reactor)", "(pt_tcpstore"},
                                                 [&](const char* name) { return line.find(name) != line.npos; });
    threads.push_back({.id = static_cast<pid_t>(std::strtol(line.c_str(), nullptr, 10)),
                       .ticks = user + system,
                       .only_serves = only_serves});
  }
  return threads;
}

}  // namespace

double HangDetector::working_seconds(double interval) {
  const auto per_second = static_cast<double>(sysconf(_SC_CLK_TCK));
  const std::map<pid_t, clock_t> before = std::exchange(thread_ticks_, {});
  clock_t total = 0;
  for (const auto& [pid, ticks] : descendant_ticks()) {
    total += ticks;
    for (const Thread& thread : threads_of(pid)) {
      thread_ticks_[thread.id] = thread.ticks;
      const clock_t used = thread.ticks - (before.contains(thread.id) ? before.at(thread.id) : 0);
      const bool is_slight = static_cast<double>(used) < kPollingShare * interval * per_second;
      polling_ticks_ += thread.only_serves || (thread.id == pid && is_slight && is_asleep(pid)) ? used : 0;
    }
  }
  return static_cast<double>(total - polling_ticks_) / per_second;
}

bool HangDetector::hung(double now) {
  if (limit_ <= 0 || now < sampled_ + std::min(1.0, limit_ / 4)) {
    return false;
  }
  const double cpu = working_seconds(now - std::exchange(sampled_, now));
  // The total falls when a process ends and nobody accounts for it, which is also a sign of life.
  if (printed_ || std::abs(cpu - cpu_when_quiet_) >= kIdleShare * limit_) {
    printed_ = false;
    quiet_since_ = now;
    cpu_when_quiet_ = cpu;
  }
  return now - quiet_since_ >= limit_;
}

}  // namespace rankwise::process
