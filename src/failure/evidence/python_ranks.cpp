#include "failure/evidence/python_ranks.hpp"

#include <fmt/format.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <fstream>
#include <set>
#include <thread>

#include "base/proc.hpp"
#include "process/package_file.hpp"
#include "process/program.hpp"

namespace rankwise::failure {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

fs::path boot_folder() { return process::package_file("_launch/boot/sitecustomize.py").parent_path(); }

// The state in /proc of the very process that wrote the evidence, or 'X' if it is gone or was on another host.
char state_of(const PythonProcess& process) {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  const base::ProcStat stat = base::stat_of(process.pid);
  std::error_code absent;
  const std::string pid_namespace = fs::read_symlink("/proc/self/ns/pid", absent);
  return fmt::format("{} {} {}", boot, pid_namespace, stat.start) == process.identity ? stat.state : 'X';
}

// Whether the process runs and handles the signal that asks for its stacks, which would otherwise kill it.
bool can_answer(const PythonProcess& process) {
  return std::string_view("RSDt").find(state_of(process)) != std::string_view::npos && process.signal >= SIGRTMIN &&
         process.signal <= SIGRTMAX && base::status_of(process.pid).handles(process.signal);
}

std::uintmax_t size_of(const fs::path& file) {
  std::error_code absent;
  return fs::file_size(file, absent);
}

// A rank that sleeps for ever and one that sleeps between polls of a file or a store have equal stacks, but only the
// second keeps waking.
std::set<pid_t> polling_among(const std::vector<PythonProcess>& processes) {
  std::map<pid_t, std::int64_t> sleepers;
  for (int sample = 0; sample < 5 && processes.size() > 1; ++sample) {
    for (const PythonProcess& process : processes) {
      if (base::is_asleep(process.pid) && can_answer(process)) {
        sleepers.try_emplace(process.pid, base::status_of(process.pid).voluntary_switches);
      }
    }
    std::this_thread::sleep_for(1ms);
  }
  std::set<pid_t> polling;
  for (int sample = 0; sample < 25 && sleepers.size() > 1 && polling.size() < sleepers.size(); ++sample) {
    std::this_thread::sleep_for(50ms);
    for (const auto& [pid, switches] : sleepers) {
      if (base::status_of(pid).voluntary_switches > switches) {
        polling.insert(pid);
      }
    }
  }
  return polling;
}

struct StackRequest {
  const PythonProcess* process;
  std::uintmax_t events_before;
  std::uintmax_t stacks_before;
};

}  // namespace

std::map<std::string, std::string> evidence_environment(const fs::path& folder, bool watch_data) {
  std::map<std::string, std::string> variables = evidence_settings(folder, watch_data);
  variables.emplace("PYTHONPATH", process::python_path_with(boot_folder()));
  return variables;
}

std::map<std::string, std::string> evidence_settings(const fs::path& folder, bool watch_data) {
  return {{"RANKWISE_EVIDENCE", fs::absolute(folder)},
          {"RANKWISE_EVIDENCE_OWNER", ""},
          {"RANKWISE_WATCH_DATA", watch_data ? "1" : "0"}};
}

void ask_python_ranks(const fs::path& folder, bool is_hung) {
  const std::vector<PythonProcess> processes = read_python_processes({folder});
  const std::set<pid_t> polling = is_hung ? polling_among(processes) : std::set<pid_t>{};
  std::vector<StackRequest> requests;
  for (const PythonProcess& process : processes) {
    if (can_answer(process)) {
      log_stack_request(process, polling.contains(process.pid));
      requests.push_back({&process, size_of(process.file), size_of(stacks_file(process))});
      // Signal the main thread, which alone runs Python's handlers, so that its sleep or wait is interrupted.
      ::syscall(SYS_tgkill, process.pid, process.pid, process.signal);
    }
  }
  // Every process dumps its stacks, but one that is blocked in native code never answers.
  const auto start = std::chrono::steady_clock::now();
  const auto is_awaited = [&](const StackRequest& request) {
    const bool dumped = size_of(stacks_file(*request.process)) != request.stacks_before;
    return size_of(request.process->file) == request.events_before &&
           std::chrono::steady_clock::now() - start < (dumped ? 150ms : 400ms) && can_answer(*request.process);
  };
  while (std::ranges::any_of(requests, is_awaited)) {
    std::this_thread::sleep_for(5ms);
  }
}

bool is_gone(const PythonProcess& process) { return state_of(process) == 'X'; }

}  // namespace rankwise::failure
