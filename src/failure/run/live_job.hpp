#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "failure/blame/rank_status.hpp"
#include "failure/evidence/crash_watch.hpp"
#include "failure/evidence/memory_kills.hpp"
#include "process/fork_server.hpp"
#include "process/output_relay.hpp"

namespace rankwise::failure {

struct JobSetup {
  process::Job job{};
  process::ForkServer* server = nullptr;  ///< Forks the ranks. Without one they execute the job's command.
  std::function<void()> poll{};           ///< Called while the server is not ready. May throw.
  std::filesystem::path evidence{};       ///< The folder that the job's variables name for Python ranks' evidence.
  std::filesystem::path logs{};           ///< Empty if no logs are kept.
  /// The descriptors that get the ranks' standard output and error, tagged by rank. A negative one gets nothing.
  int output = -1;
  int errors = -1;
  bool catches_crashes = true;  ///< Load the handler that takes a crashing rank's native stack.
};

/// A job's processes and their output: starting them, what they tell of each rank, and ending them.
class LiveJob {
 public:
  explicit LiveJob(JobSetup setup);

  /// Waits for at most `milliseconds` until something happens, and deals with it. Returns the ranks that printed.
  std::vector<int> step(int milliseconds);

  [[nodiscard]] const std::vector<process::RankProcess>& ranks() const { return group_->ranks(); }
  [[nodiscard]] pid_t supervisor() const { return group_->supervisor(); }
  [[nodiscard]] bool all_ended() const { return group_->all_ended(); }
  [[nodiscard]] const std::filesystem::path& evidence() const { return evidence_; }
  [[nodiscard]] const std::string& log_error() const { return relay_.log_error(); }

  /// Whether a rank has crashed, or ended with anything but status 0.
  bool has_death();

  /// What the processes and their output tell now. Those that still run are `kAlive`.
  JobStatus status();

  /// Adds the native stacks of ranks that still run, for about `seconds`. Those not known to wait come first.
  void add_native_stacks(JobStatus& job, double seconds);

  /// Sends `signal` to the ranks that still run, gives them `seconds` to end, and kills all that is left. A further
  /// interrupt cuts the wait short. Then passes on the rest of the output.
  void end(int signal, double seconds);

  /// What the evidence lacks, and why.
  [[nodiscard]] std::vector<std::string> notes() const;

 private:
  RankStatus status_of_rank(int rank, pid_t worker);
  void note_obstacle(const std::string& obstacle);
  bool is_dumping_core();
  std::vector<pid_t> wrapped_handlers_of(int signal);
  void ask_to_end(int signal, double seconds);

  std::filesystem::path evidence_;
  CrashWatch crashes_;
  MemoryKills memory_kills_;
  std::unique_ptr<process::RankGroup> group_;
  process::OutputRelay relay_;  // It starts a thread, so it must come after the fork.
  std::map<int, std::string> killed_for_memory_;
  double next_memory_check_ = 0;
  std::vector<std::string> notes_;
};

}  // namespace rankwise::failure
