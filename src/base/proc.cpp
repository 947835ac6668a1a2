#include "process/process_facts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>

namespace rankwise::process {

ProcessFacts facts_of(pid_t pid) {
  constexpr std::int64_t kKibibyte = 1024;
  ProcessFacts facts;
  std::ifstream status(fmt::format("/proc/{}/status", pid));
  for (std::string name, value; std::getline(status, name, ':') && std::getline(status, value);) {
    const std::int64_t number = std::strtoll(value.c_str(), nullptr, 10);
    if (name == "State") {
      facts.is_running = value.starts_with("\tR");
      facts.is_stopped = value.starts_with("\tT") || value.starts_with("\tt");
    } else if (name == "PPid") {
      facts.parent = static_cast<pid_t>(number);
    } else if (name == "CoreDumping") {
      facts.is_dumping_core = number != 0;
    } else if (name == "VmHWM") {
      facts.peak_memory = number * kKibibyte;
    } else if (name == "voluntary_ctxt_switches") {
      facts.pauses = number;
    } else if (name == "SigCgt") {
      facts.handled_signals = std::strtoull(value.c_str(), nullptr, 16);
    }
  }
  return facts;
}

bool is_asleep(pid_t pid) {
  std::string function;
  std::ifstream(fmt::format("/proc/{}/wchan", pid)) >> function;
  return function.find("nanosleep") != std::string::npos;
}

std::string executable_of(pid_t pid) {
  std::error_code gone;
  return std::filesystem::read_symlink(fmt::format("/proc/{}/exe", pid), gone).filename();
}

bool is_wrapper(pid_t pid) {
  constexpr std::array kWrappers{"sh", "bash", "dash", "zsh", "ksh", "busybox", "timeout", "time", "uv"};
  return std::ranges::count(kWrappers, executable_of(pid)) > 0;
}

std::vector<pid_t> wrapped_processes(pid_t pid, const std::map<pid_t, std::vector<pid_t>>& children) {
  std::vector<pid_t> processes{pid};
  for (size_t i = 0; i < processes.size(); ++i) {
    if (const auto found = children.find(processes[i]); found != children.end() && is_wrapper(processes[i])) {
      processes.insert(processes.end(), found->second.begin(), found->second.end());
    }
  }
  return processes;
}

pid_t working_process(pid_t pid, const std::map<pid_t, std::vector<pid_t>>& children) {
  return std::ranges::max(wrapped_processes(pid, children), {}, [&](pid_t process) {
    return std::pair(!children.contains(process) || !is_wrapper(process), facts_of(process).peak_memory);
  });
}

}  // namespace rankwise::process
