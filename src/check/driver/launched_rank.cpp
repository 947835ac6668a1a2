#include "check/driver/launched_rank.hpp"

#include <fmt/format.h>

#include "base/error.hpp"
#include "base/host.hpp"
#include "base/proc.hpp"
#include "check/driver/protection.hpp"
#include "process/child.hpp"
#include "process/job_message.hpp"
#include "process/rank_environment.hpp"

namespace rankwise::check {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCheckVariable = "RANKWISE_CHECK_PROCESS";

std::string identity_of(pid_t process) { return fmt::format("{} {}", base::host_name(), process); }

bool descends_from(const std::string& identity) {
  pid_t process = getppid();
  while (process > 1 && identity_of(process) != identity) {
    process = base::status_of(process).parent;
  }
  return identity_of(process) == identity;
}

}  // namespace

std::vector<std::string> prepare_launched_ranks(process::Job job, const fs::path& run) {
  job.environment[kCheckVariable] = identity_of(getpid());
  process::save_job(run / "evidence" / "job", job);
  return {fs::read_symlink("/proc/self/exe"), kLaunchedRankCommand, run};
}

void become_launched_rank(const std::vector<std::string>& words) {
  const fs::path run = words.at(0);
  if (!fs::exists(run)) {
    throw base::Error(fmt::format("{} cannot see the folder {}; give --out DIR on a file system that all hosts share",
                                  base::host_name(), run.string()));
  }
  const process::Job job = process::load_job(run / "evidence" / "job");
  process::set_variables(job.environment);
  const std::vector<std::string> program(words.begin() + 1, words.end());
  if (job.sandbox && !descends_from(job.environment.at(kCheckVariable))) {
    const Protection protection(
        {.out = run.parent_path(), .trials = job.sandbox->private_dir, .command = program, .has_outside_peers = true});
    if (const auto reason = protection.refusal_reason()) {
      throw base::Error(*reason);
    }
    protection.enter(job.sandbox->private_dir);
  }
  errno = process::exec_program(program);
  base::throw_errno("cannot start " + program.at(0));
}

}  // namespace rankwise::check
