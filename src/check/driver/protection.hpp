#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "process/sandbox/sandbox.hpp"

namespace rankwise::check {

/// The Hugging Face hub's cache, which need not exist.
std::filesystem::path hub_cache();

/// Chooses, from what this system allows, the means that keep a program's writes from the user's files.
class Protection {
 public:
  struct Options {
    std::filesystem::path out;     ///< The output folder, which stays real.
    std::filesystem::path trials;  ///< A folder in `out` where the means are tried. It is created, and left empty.
    std::vector<std::string> command;
    /// The job's other ranks, or the daemon that starts them, are outside this process tree. They could not reach each
    /// other through a mount namespace, nor read each other's memory under Landlock.
    bool has_outside_peers = false;
  };

  explicit Protection(const Options& options);

  /// Why the program must not be started, if nothing can protect the files.
  [[nodiscard]] std::optional<std::string> refusal_reason() const;

  /// Chooses means under which a run's writes stay in its private folder, for another run to start from. Returns the
  /// reason if there are none. `trials` is as in Options.
  std::optional<std::string> keep_files(const std::filesystem::path& trials);

  /// The sandbox of a run whose writes go to `private_dir`, or nullopt if the user has asked for real writes.
  [[nodiscard]] std::optional<process::SandboxPlan> plan(const std::filesystem::path& private_dir) const;

  /// The variables that a run needs in that sandbox.
  [[nodiscard]] std::map<std::string, std::string> environment(const std::filesystem::path& private_dir) const;

  /// Sets those variables and puts the calling process in that sandbox. See enter_sandbox.
  void enter(const std::filesystem::path& private_dir) const;

  /// For the report: what was forbidden, and what could be neither redirected nor forbidden.
  [[nodiscard]] std::vector<std::string> notes(const std::filesystem::path& private_dir) const;

  /// The reason for an inconclusive verdict, if `output` shows that a run failed on a write that was forbidden.
  [[nodiscard]] std::optional<std::string> explain_failure(const std::string& output) const;

 private:
  [[nodiscard]] bool only_forbids() const { return !plan_.overlay && !plan_.tracer; }
  [[nodiscard]] std::string describe_missing_means() const;

  process::SandboxPlan plan_;
  bool writes_are_real_ = false;
  std::optional<std::string> no_overlay_;
  std::optional<std::string> no_tracer_;
};

}  // namespace rankwise::check
