#include "check/driver/protection.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <fstream>
#include <set>

#include "base/cuda_driver.hpp"
#include "base/host.hpp"
#include "process/rank_environment.hpp"
#include "process/sandbox/landlock.hpp"
#include "process/sandbox/mounts.hpp"
#include "process/sandbox/private_view.hpp"
#include "process/sandbox/tracer.hpp"

namespace rankwise::check {
namespace {

namespace fs = std::filesystem;

fs::path from_variable(const char* name, const fs::path& otherwise = {}) {
  const std::string value = base::variable(name);
  return value.empty() ? otherwise : fs::absolute(value);
}

fs::path cache_folder() { return from_variable("XDG_CACHE_HOME", from_variable("HOME", "/") / ".cache"); }

// HF_HUB_CACHE may name a folder that has the user's own files as well.
bool holds_only_downloads(const fs::path& cache) {
  std::error_code absent;
  return std::ranges::all_of(fs::directory_iterator(cache, absent), [](const fs::directory_entry& entry) {
    const std::string name = entry.path().filename();
    return name.find("s--") != std::string::npos || name.starts_with('.') || name.starts_with("version") ||
           name.starts_with("tmp") || name == "CACHEDIR.TAG";
  });
}

std::vector<fs::path> anchors_of(const std::vector<std::string>& command) {
  std::vector<fs::path> anchors{fs::current_path(), from_variable("HOME", "/"), from_variable("TMPDIR", "/tmp")};
  std::error_code ignored;
  for (const std::string& word : command) {
    const fs::path path = fs::absolute(word.substr(word.find('=') + 1), ignored);
    anchors.push_back(fs::is_directory(path, ignored) ? path : path.parent_path());
  }
  std::erase_if(anchors, [&](const fs::path& path) { return !fs::is_directory(path, ignored); });
  return anchors;
}

// The folders of the sockets of an outer launcher and of NVIDIA's MPS, unless they hold the user's files.
std::vector<fs::path> launcher_folders() {
  std::vector<fs::path> folders{from_variable("PMIX_SERVER_TMPDIR"), from_variable("PALS_SPOOL_DIR")};
  // torchrun gives each rank a folder attempt_N/RANK. Users set the variable too, to a file beside their results.
  if (const fs::path folder = from_variable("TORCHELASTIC_ERROR_FILE").parent_path();
      folder.parent_path().filename().string().starts_with("attempt_")) {
    folders.push_back(folder);
  }
  if (const fs::path mps = from_variable("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"); fs::exists(mps / "control")) {
    folders.push_back(mps);
  }
  std::erase_if(folders, [](const fs::path& folder) {
    return folder.empty() || std::ranges::any_of(anchors_of({"/tmp"}), [&](const fs::path& anchor) {
             return process::is_within(fs::weakly_canonical(anchor), fs::weakly_canonical(folder));
           });
  });
  return folders;
}

// The sockets of the machine's services, such as NVIDIA's, Slurm's and MUNGE's. None can be reached under an overlay.
std::set<fs::path> service_sockets() {
  std::set<fs::path> sockets;
  std::ifstream table("/proc/net/unix");
  std::error_code ignored;
  for (std::string line; std::getline(table, line);) {
    const size_t start = line.find(" /");
    const fs::path path = start == std::string::npos ? "" : fs::canonical(line.substr(start + 1), ignored);
    if (process::is_within(path, "/run") && fs::is_socket(path, ignored)) {
      sockets.insert(path);
    }
  }
  return sockets;
}

// CUDA's first use on a host creates device files through a set-user-ID helper, which has no rights in the sandbox.
void create_gpu_device_files() {
  if (fs::exists("/dev/nvidia-uvm")) {
    return;
  }
  process::failure_in_child([] { base::start_cuda_driver(); });
}

}  // namespace

fs::path hub_cache() {
  return from_variable("HF_HUB_CACHE", from_variable("HF_HOME", cache_folder() / "huggingface") / "hub");
}

Protection::Protection(const Options& options) : writes_are_real_(base::variable("RANKWISE_REAL_WRITES") == "1") {
  if (writes_are_real_) {
    return;
  }
  // Download caches stay real, so that each run need not fetch its model again.
  plan_.shared = {from_variable("TORCH_HOME", cache_folder() / "torch") / "hub"};
  if (holds_only_downloads(hub_cache())) {
    plan_.shared.push_back(hub_cache());
  }
  plan_.anchors = anchors_of(options.command);
  plan_.shared.push_back(options.out);
  std::ranges::copy(launcher_folders(), std::back_inserter(plan_.shared));
  std::ranges::copy(service_sockets(), std::back_inserter(plan_.shared));
  create_gpu_device_files();

  fs::create_directories(options.trials);
  no_tracer_ = process::why_no_tracer(process::make_unique_directory(options.trials / "trial-"));
  plan_.tracer = !no_tracer_;
  if (options.has_outside_peers) {
    no_overlay_ = "its ranks are started apart";
  } else if (base::variable("RANKWISE_NO_SANDBOX") == "1") {
    no_overlay_ = "RANKWISE_NO_SANDBOX is set";
  } else {
    plan_.private_dir = options.trials;
    no_overlay_ = process::why_no_sandbox(plan_);
  }
  plan_.overlay = !no_overlay_;
  plan_.landlock =
      plan_.tracer ? process::landlock_version() >= 2 && !options.has_outside_peers : process::landlock_version() >= 1;
}

std::string Protection::describe_missing_means() const {
  return fmt::format("no overlay: {}; no tracer: {}", no_overlay_.value_or(""), no_tracer_.value_or(""));
}

std::optional<std::string> Protection::refusal_reason() const {
  if (writes_are_real_ || !only_forbids() || plan_.landlock) {
    return std::nullopt;
  }
  return fmt::format(
      "the program was not started, because its writes can be neither redirected nor forbidden here ({}; no Landlock); "
      "allow user namespaces or ptrace, or work in a copy of your files and set RANKWISE_REAL_WRITES=1",
      describe_missing_means());
}

std::optional<std::string> Protection::keep_files(const fs::path& trials) {
  if (writes_are_real_) {
    return "--resume needs a private view of the files for each run; unset RANKWISE_REAL_WRITES";
  }
  if (plan_.overlay) {
    // Where the output folder cannot be an overlay's upper layer, that layer is in memory.
    process::SandboxPlan trial = plan_;
    trial.private_dir = trials;
    trial.tracer = false;
    process::failure_in_child([&] { process::enter_sandbox(trial); });
    plan_.overlay = fs::exists(trials / "files");
    no_overlay_ = plan_.overlay ? no_overlay_ : "it cannot keep files in the output folder";
    process::remove_tree(trials);
  }
  if (!only_forbids()) {
    return std::nullopt;
  }
  return fmt::format(
      "the program's checkpoint cannot be kept for a second start ({}); choose an --out on a local disk, or allow "
      "ptrace",
      describe_missing_means());
}

std::optional<process::SandboxPlan> Protection::plan(const fs::path& private_dir) const {
  process::SandboxPlan plan = plan_;
  plan.private_dir = private_dir;
  return writes_are_real_ ? std::nullopt : std::optional(plan);
}

std::map<std::string, std::string> Protection::environment(const fs::path& private_dir) const {
  if (writes_are_real_ || !only_forbids()) {
    return {};
  }
  fs::create_directories(private_dir / "tmp");
  return {{"TMPDIR", private_dir / "tmp"}};
}

void Protection::enter(const fs::path& private_dir) const {
  process::set_variables(environment(private_dir));
  if (const std::optional<process::SandboxPlan> sandbox = plan(private_dir)) {
    process::enter_sandbox(*sandbox);
  }
}

std::vector<std::string> Protection::notes(const fs::path& private_dir) const {
  if (writes_are_real_) {
    return {"RANKWISE_REAL_WRITES is set, so every run wrote to your real files, and may have read another's output"};
  }
  std::vector<std::string> notes;
  if (only_forbids()) {
    notes.push_back(fmt::format(
        "the program's writes were forbidden, not redirected ({}); writes to /dev/shm and changes of a file's {}mode, "
        "owner or times could be neither",
        describe_missing_means(), process::landlock_version() < 3 ? "length, " : ""));
  }
  if (const std::vector<std::string> calls = process::refused_calls(private_dir); !calls.empty()) {
    notes.push_back(fmt::format("the program was refused {}, which cannot be redirected", fmt::join(calls, " and ")));
  }
  return notes;
}

std::optional<std::string> Protection::explain_failure(const std::string& output) const {
  const char* sign = plan_.overlay ? "Read-only file system" : "Permission denied";
  if (writes_are_real_ || plan_.tracer || output.find(sign) == std::string::npos) {
    return std::nullopt;
  }
  return fmt::format(
      "the program failed with \"{}\", and some of its writes had to be forbidden because they could not be redirected "
      "({}); switch that write off for the check, or allow ptrace",
      sign, no_tracer_.value_or(""));
}

}  // namespace rankwise::check
