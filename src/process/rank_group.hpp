#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "base/descriptor.hpp"
#include "process/job.hpp"

namespace rankwise::process {

struct RankProcess {
  pid_t pid = 0;                        ///< Zero until the rank has started.
  std::optional<int> status{};          ///< The wait status, once the rank has ended.
  double ended = 0;                     ///< Unix seconds.
  std::int64_t peak_memory = 0;         ///< Resident bytes of the rank, or of its largest child that it waited for.
  std::vector<base::Descriptor> pipes;  ///< Standard output, then standard error unless merged. Reads do not block.
};

/// A fork server would not run a job. The message is the server's reason.
struct JobRefused : base::Error {
  using Error::Error;
};

/// The client's end of a supervisor, through which it controls a job's ranks. The ranks and all their descendants end
/// when this object is destroyed or the caller dies. Not thread-safe.
class RankGroup {
 public:
  /// Starts a supervisor with `descriptors`, which are in the order that `supervise` takes. Returns the supervisor's
  /// pid if it is a child of the caller, else 0.
  using Start = std::function<pid_t(std::vector<base::Descriptor>& descriptors, RankGroup& group)>;
  RankGroup(const Job& job, const Start& start);

  /// Executes the job's command below a child of the caller. Until this object is destroyed the caller adopts orphans,
  /// so that it can end them if the supervisor is killed. Create it before starting threads.
  explicit RankGroup(const Job& job);

  ~RankGroup();
  RankGroup(const RankGroup&) = delete;
  RankGroup& operator=(const RankGroup&) = delete;

  /// For a `Start`: forks, and in the child closes this group's own descriptors. Returns as fork() does.
  pid_t fork_supervisor();

  /// Readable when `update` has work.
  [[nodiscard]] int descriptor() const { return control_.get(); }
  /// Reads the ranks' starts and exits. Throws JobRefused, or Error if the job cannot start or the supervisor has died.
  void update();

  [[nodiscard]] pid_t supervisor() const { return supervisor_; }  ///< Zero until the supervisor is ready.
  [[nodiscard]] bool is_disconnected() const { return is_disconnected_; }
  [[nodiscard]] std::vector<RankProcess>& ranks() { return ranks_; }
  [[nodiscard]] bool all_ended() const;

  /// Signals the process group of each rank that still runs.
  void signal(int number);
  /// Kills every process of the job and waits for that. Returns false if one is stuck in the kernel and survives.
  bool end() noexcept;

 private:
  std::vector<RankProcess> ranks_;
  base::Descriptor control_;
  pid_t child_ = 0;
  pid_t supervisor_ = 0;
  bool is_disconnected_ = false;
  std::optional<int> was_subreaper_;
};

}  // namespace rankwise::process
