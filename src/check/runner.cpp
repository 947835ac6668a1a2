#include "check/runner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "blame/call_audit.hpp"
#include "blame/first_failure.hpp"
#include "check/journal.hpp"
#include "launch/program.hpp"
#include "launch/python_evidence.hpp"
#include "launch/python_ranks.hpp"
#include "launch/sandbox.hpp"
#include "launch/story_of.hpp"
#include "trace/writer.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;

fs::path from_variable(const char* name, const fs::path& otherwise = {}) {
  const char* value = std::getenv(name);
  return value == nullptr || *value == '\0' ? otherwise : fs::absolute(value);
}

fs::path cache_folder() { return from_variable("XDG_CACHE_HOME", from_variable("HOME", "/") / ".cache"); }
fs::path hub_cache() {
  return from_variable("HF_HUB_CACHE", from_variable("HF_HOME", cache_folder() / "huggingface") / "hub");
}

std::map<std::string, std::string> server_environment(Workspace& workspace) {
  std::map<std::string, std::string> environment;
  // Forked ranks share the server's string hashes. Fixing them makes the order of a set the same in every check.
  if (std::getenv("PYTHONHASHSEED") == nullptr) {
    environment["PYTHONHASHSEED"] = "0";
  }
  // A cache that does not exist yet would be private to each run, and each would download its model again.
  if (std::error_code ignored; !fs::exists(hub_cache(), ignored)) {
    environment["HF_HUB_CACHE"] = workspace.claim("downloads");
  }
  return environment;
}

void throw_if_recorder_failed(const JobResult& result) {
  constexpr std::string_view kLead = "\nrankwise: ";
  for (const RankExit& exit : result.ranks) {
    if (const size_t at = exit.log_tail.rfind(kLead); at != std::string::npos && exit.exit_code == kRecorderFailed) {
      const std::string message = exit.log_tail.substr(at + kLead.size());
      throw Error(message.substr(0, message.find('\n')));
    }
  }
  if (!result.error.empty()) {
    throw Error(result.error);
  }
}

/// Follows the collectives of one run.
class Lookout {
 public:
  /// A noise run changes buffers on purpose, so of its calls only the order is kept.
  Lookout(const fs::path& trace, bool watches_data, Job& job) : folder_(trace / "evidence"), audit_(folder_) {
    fs::create_directory(folder_);
    job.evidence = folder_;
    job.stop_file = folder_ / "stop";
    job.environment.merge(evidence_environment(folder_, watches_data));
  }

  // Ranks whose calls disagree would wait until the hang timeout. After any other fault the run goes on, so that the
  // first wrong tensor can be named.
  void poll() {
    constexpr int kPollsForLatecomers = 10;
    quiet_polls_ = audit_.poll() ? 0 : quiet_polls_ + 1;
    if (quiet_polls_ == kPollsForLatecomers && audit_.has_fault("collective")) {
      const std::ofstream created(folder_ / "stop");
    }
  }

  Recording conclude(const JobResult& result) {
    const auto is_clean = [](const RankExit& exit) { return exit.exit_code == 0 && exit.signal == 0; };
    const bool reached_end = result.ended_on_request || std::ranges::all_of(result.ranks, is_clean);
    // Ranks that the recorder has stopped did not finish, so their ends are left unknown.
    JobStory story;
    if (!reached_end) {
      story = story_of(result);
      add_python_evidence(folder_, story);
    }
    audit_.conclude(story);
    if (reached_end && !audit_.has_fault("collective")) {
      return {.watched = {story.fault, audit_.notes()}};
    }
    const std::vector<Finding> findings = first_failure(story);
    return {.failure = findings.empty() ? first_failure(story_of(result)).at(0) : findings.front()};
  }

 private:
  fs::path folder_;
  CallAudit audit_;
  int quiet_polls_ = 0;
};

}  // namespace

Runner::Runner(Workspace& workspace, const fs::path& python, const std::vector<std::string>& first, double hang_seconds,
               Observer observer)
    : workspace_(workspace),
      hang_seconds_(hang_seconds),
      observer_(std::move(observer)),
      server_(python_command(python, "serve", first), server_environment(workspace)) {
  const fs::path trial = workspace.claim("trial");
  const char* declined = std::getenv("RANKWISE_NO_SANDBOX");
  unprotected_ = declined != nullptr && std::string_view(declined) == "1" ? "RANKWISE_NO_SANDBOX is set"
                                                                          : sandbox_obstacle(sandbox_for(trial, first));
  remove_tree(trial);
  if (unprotected_) {
    observer_.warn(fmt::format(
        "the program cannot be given a private view of your files ({}). Files that it changes through Python, "
        "torch.save or safetensors are put back after each run; other writes stay.",
        *unprotected_));
  }
}

SandboxPlan Runner::sandbox_for(const fs::path& folder, const std::vector<std::string>& command) const {
  SandboxPlan plan{.private_dir = folder, .shared = {workspace_.path()}, .anchors = {fs::current_path()}};
  const fs::path home = from_variable("HOME", "/");
  plan.anchors.push_back(home);
  plan.anchors.push_back(from_variable("TMPDIR", "/tmp"));
  for (const std::string& word : command) {
    std::error_code ignored;
    const fs::path path = fs::absolute(word.substr(word.find('=') + 1), ignored);
    plan.anchors.push_back(fs::is_directory(path, ignored) ? path : path.parent_path());
  }
  std::erase_if(plan.anchors, [](const fs::path& path) {
    std::error_code ignored;
    return !fs::is_directory(path, ignored);
  });
  // Downloads are kept, or each run would fetch its model again.
  plan.shared.push_back(hub_cache());
  plan.shared.push_back(from_variable("TORCH_HOME", cache_folder() / "torch") / "hub");
  return plan;
}

Recording Runner::record(const std::string& name, const Subject& subject, RecordSettings settings) {
  settings.out = workspace_.claim(name);
  settings.spawns = subject.ranks == 0;
  begin_trace(settings.out, {.command = subject.command, .steps = settings.steps, .noise_seed = settings.noise_seed});
  Job job{.command = subject.command,
          .ranks = subject.ranks,
          .log_dir = settings.out / "logs",
          .hang_seconds = hang_seconds_};
  fs::create_directory(job.log_dir);
  std::optional<Journal> journal;
  FileTimes before;
  if (unprotected_) {
    before = file_times(fs::current_path(), workspace_.path());
    settings.journal = workspace_.claim("journal");
    journal.emplace(settings.journal);
  } else {
    job.sandbox = sandbox_for(settings.out / "private", subject.command);
  }
  job.environment[kSettingsVariable] = to_text(settings);
  job.environment["PYTHONUNBUFFERED"] = "1";

  const std::string ranks =
      subject.ranks == 0 ? "" : fmt::format(" on {} rank{}", subject.ranks, subject.ranks == 1 ? "" : "s");
  Lookout lookout(settings.out, settings.noise_seed == 0, job);
  const JobResult result = server_.run(job, [&] {
    observer_.progress(fmt::format("running {}{}", name, ranks));
    lookout.poll();
  });
  journal.reset();
  if (unprotected_ && !leak_) {
    leak_ = first_change(before, file_times(fs::current_path(), workspace_.path()));
  }
  if (settings.noise_seed != 0) {  // Whatever it saved holds perturbed numbers.
    remove_tree(settings.out / "private");
  }
  throw_if_recorder_failed(result);
  Recording recording = lookout.conclude(result);
  if (recording.failure) {
    // The program may have been the first to find the disk full.
    require_space(workspace_.path(), std::uintmax_t{1} << 16);
  } else {
    recording.runs = read_trace(settings.out);
  }
  return recording;
}

}  // namespace rankwise
