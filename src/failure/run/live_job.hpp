#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "failure/blame/rank_status.hpp"
#include "failure/evidence/crash_watch.hpp"
#include "failure/evidence/memory_kills.hpp"
#include "failure/run/run.hpp"
#include "process/output_relay.hpp"
#include "process/rank_group.hpp"

namespace rankwise::failure {

struct JobFolders {
  std::filesystem::path evidence{};
  std::filesystem::path logs{};       ///< Empty if no logs are kept.
  std::filesystem::path temporary{};  ///< Removed when the job ends, unless empty.
};

/// A job's processes and their output: starting them, what they tell of each rank, and ending them.
class LiveJob {
 public:
  LiveJob(const RunOptions& options, const JobFolders& folders);

  /// Waits for at most `milliseconds` until something happens, and deals with it. Returns the ranks that printed.
  std::vector<int> step(int milliseconds);

  [[nodiscard]] const std::vector<process::RankProcess>& ranks() { return kept_.ranks(); }
  [[nodiscard]] bool all_ended() const { return kept_.all_ended(); }

  /// Whether a rank has crashed, or ended with anything but status 0.
  bool has_death();

  /// What the processes and their output tell now. Those that still run are `kAlive`.
  JobStatus story();

  /// Adds the native stacks of ranks that still run, for about `seconds`. Those not known to wait come first.
  void add_native_stacks(JobStatus& job, double seconds);

  /// Sends `signal` to the ranks that still run, gives them `seconds` to end, and kills all that is left. A further
  /// interrupt cuts the wait short. Then passes on the rest of the output.
  void end(int signal, double seconds);

  /// What the evidence lacks, and why.
  [[nodiscard]] std::vector<std::string> notes() const;

 private:
  RankStatus story_of_rank(int rank, pid_t worker);
  void note_obstacle(const std::string& obstacle);
  bool is_dumping_core();
  std::vector<pid_t> wrapped_handlers_of(int signal);
  void ask_to_end(int signal, double seconds);

  CrashWatch crashes_;
  MemoryKills memory_kills_;
  process::RankGroup kept_;
  process::OutputRelay relay_;  // It starts a thread, so it must come after the fork.
  std::map<int, std::string> killed_for_memory_;
  double next_memory_check_ = 0;
  std::vector<std::string> notes_;
};

}  // namespace rankwise::failure
