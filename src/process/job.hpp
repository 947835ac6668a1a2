#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace rankwise::process {

/// Where a run's writes go instead of the user's files, and by which means.
struct SandboxPlan {
  /// A write to /a/b lands at private_dir/files/a/b. Each run needs a folder of its own.
  std::filesystem::path private_dir{};
  /// These stay real and writable: the output folder, caches. Those that do not exist are skipped.
  std::vector<std::filesystem::path> shared{};
  /// These must be writable in the sandbox even for a user who does not own their parents: cwd, home, script folder.
  std::vector<std::filesystem::path> anchors{};
  bool overlay = true;    ///< Overlay the file system in a mount namespace.
  bool tracer = false;    ///< Redirect the system calls that write where there is no overlay.
  bool landlock = false;  ///< With no overlay: have the kernel forbid any write to a real file.
};

/// One run of a program on some ranks.
struct Job {
  std::vector<std::string> command{};
  /// 0 starts the command once with no rank variables, for a program that spawns its own ranks.
  int ranks = 1;
  /// Set last, so it overrides both the inherited environment and the rank variables.
  std::map<std::string, std::string> environment{};
  /// rank-R.log in this folder gets rank R's standard output and error.
  std::filesystem::path log_dir{};
  std::optional<SandboxPlan> sandbox{};
  /// The job is hung after this long with no output and under 3% of one core. 0 waits for ever.
  double hang_seconds = 120;
  /// Where Python ranks keep evidence, if they do. They are asked for their stacks before they are ended.
  std::filesystem::path evidence{};
  /// The job counts as hung once this file exists.
  std::filesystem::path stop_file{};
  /// The job is ended, with no failure, once this file exists.
  std::filesystem::path end_file{};
  /// How long the command has after SIGTERM, for a launcher that must end ranks on other hosts. 0 kills it at once.
  double ending_seconds = 0;
  /// RankGroup calls this in each forked rank, if it is set, instead of executing the command. Returns the exit status.
  std::function<int(int rank)> body{};
};

struct RankExit {
  int rank = 0;
  int exit_code = 0;  ///< 0 when a signal ended the rank.
  int signal = 0;
  bool ended_by_launcher = false;
  double seconds = 0;      ///< When it ended, in Unix time.
  std::string log_tail{};  ///< The last 8 KB, kept in memory so that it survives a full disk.
};

struct JobResult {
  std::vector<RankExit> ranks{};  ///< In rank order; empty when the job could not be started.
  bool hung = false;
  bool ended_on_request = false;
  std::string
      error{};  ///< The launcher's own trouble, such as a sandbox it could not build or a log it could not write.
};

}  // namespace rankwise::process
