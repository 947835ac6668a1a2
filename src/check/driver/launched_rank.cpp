#include "check/launched_rank.hpp"

#include <fmt/format.h>

#include "check/protection.hpp"
#include "launch/channel.hpp"
#include "launch/process_facts.hpp"
#include "launch/program.hpp"
#include "launch/sandbox.hpp"
#include "tensor/host.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCheckVariable = "RANKWISE_CHECK_PROCESS";

std::string identity_of(pid_t process) { return fmt::format("{} {}", host_name(), process); }

bool descends_from(const std::string& identity) {
  pid_t process = getppid();
  while (process > 1 && identity_of(process) != identity) {
    process = facts_of(process).parent;
  }
  return identity_of(process) == identity;
}

}  // namespace

std::vector<std::string> prepare_launched_ranks(Job job, const fs::path& run) {
  job.environment[kCheckVariable] = identity_of(getpid());
  save_job(run / "evidence" / "job", job);
  return {fs::read_symlink("/proc/self/exe"), kLaunchedRankCommand, run};
}

void become_launched_rank(const std::vector<std::string>& words) {
  const fs::path run = words.at(0);
  if (!fs::exists(run)) {
    throw Error(fmt::format("{} cannot see the folder {}; give --out DIR on a file system that all hosts share",
                            host_name(), run.string()));
  }
  const Job job = load_job(run / "evidence" / "job");
  for (const auto& [name, value] : job.environment) {
    setenv(name.c_str(), value.c_str(), 1);
  }
  std::vector<std::string> program(words.begin() + 1, words.end());
  if (job.sandbox && !descends_from(job.environment.at(kCheckVariable))) {
    const Protection protection(
        {.out = run.parent_path(), .trials = job.sandbox->private_dir, .command = program, .has_outside_peers = true});
    if (const auto obstacle = protection.obstacle()) {
      throw Error(*obstacle);
    }
    protection.enter(job.sandbox->private_dir);
  }
  exec_program(std::move(program));
}

}  // namespace rankwise
