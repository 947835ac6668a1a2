#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>

#include "failure/blame/rank_status.hpp"
#include "failure/evidence/crash_watch.hpp"
#include "failure/evidence/memory_kills.hpp"
#include "process/fork_server.hpp"
#include "process/output_relay.hpp"

namespace rankwise::failure {

struct JobSetup {
  process::Job job{};
  process::ForkServer* server = nullptr;  ///< Forks the ranks. If null, they execute the command.
  std::function<void()> poll{};           ///< Called while the server is not ready. May throw.
  std::filesystem::path evidence{};       ///< The folder that the job's variables name for Python ranks' evidence.
  std::filesystem::path logs{};           ///< Empty if no logs are kept.
  /// The descriptors that get the ranks' standard output and error, tagged by rank. A negative one gets nothing.
  int output = -1;
  int errors = -1;
  bool catches_crashes = true;  ///< Load the handler that takes a crashing rank's native stack.
};

/// A running job: starts its processes, relays their output, reports each rank's status, and ends them.
class LiveJob {
 public:
  explicit LiveJob(JobSetup setup);

  /// Waits for at most `milliseconds` for output, an exit or a crash, and handles it. Returns the ranks that printed.
  std::vector<int> step(int milliseconds);

  [[nodiscard]] const std::vector<process::RankProcess>& ranks() const { return group_->ranks(); }
  [[nodiscard]] pid_t supervisor() const { return group_->supervisor(); }
  [[nodiscard]] bool all_ended() const { return group_->all_ended(); }
  [[nodiscard]] const std::filesystem::path& evidence() const { return evidence_; }
  [[nodiscard]] const std::string& log_error() const { return relay_.log_error(); }

  /// Whether a rank has crashed, or ended with anything but status 0.
  bool has_death();

  /// The status that the processes and their output show now. Ranks that still run are `kAlive`.
  JobStatus status();

  /// Adds the native stacks of running ranks, for about `seconds`. Ranks that are not known to wait come first.
  void add_native_stacks(JobStatus& job, double seconds);

  /// Sends `signal` to the ranks that still run, gives them `seconds` to end, and kills all that is left. A further
  /// interrupt cuts the wait short. Then passes on the rest of the output.
  void end(int signal, double seconds);

  /// Notes for the report on what the evidence lacks, and why.
  [[nodiscard]] std::vector<std::string> notes() const;

 private:
  RankStatus status_of_rank(int rank, pid_t worker);
  void note_missing_stack(const std::string& reason);
  bool is_dumping_core();
  std::vector<pid_t> wrapped_handlers_of(int signal);
  void ask_to_end(int signal, double seconds);

  std::filesystem::path evidence_;
  CrashWatch crashes_;
  MemoryKills memory_kills_;
  std::unique_ptr<process::RankGroup> group_;
  process::OutputRelay relay_;  // Declared after group_, because it starts a thread and group_ forks.
  std::map<int, std::string> killed_for_memory_;
  double next_memory_check_ = 0;
  std::vector<std::string> notes_;
};

}  // namespace rankwise::failure
