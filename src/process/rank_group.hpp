#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <vector>

#include "base/clock.hpp"
#include "base/descriptor.hpp"
#include "process/job.hpp"

namespace rankwise::process {

struct RankProcess {
  pid_t pid = 0;                 ///< Zero until it has started.
  std::optional<int> status{};   ///< Its wait status, once it has ended.
  double ended = 0;              ///< Unix seconds.
  std::int64_t peak_memory = 0;  ///< Resident bytes of the largest process: itself, or a child that it waited for.
  base::Descriptor output;       ///< The reading ends of its standard output and error, which do not block.
  base::Descriptor errors;
};

/// A job's ranks, executed below a keeper. The keeper times their exits however busy the caller is, and ends all that
/// they started when this object is destroyed or the caller dies. Create it before starting threads.
class RankGroup {
 public:
  /// Uses the job's command or body, ranks and environment. The keeper removes `temporary`, unless empty, at its end.
  RankGroup(const Job& job, const std::filesystem::path& temporary);
  ~RankGroup();
  RankGroup(const RankGroup&) = delete;
  RankGroup& operator=(const RankGroup&) = delete;

  /// Readable when `update` has news.
  [[nodiscard]] int descriptor() const { return socket_.get(); }

  /// Takes note of starts and exits. Throws Error if a rank could not be started or the keeper has died.
  void update();

  [[nodiscard]] std::vector<RankProcess>& ranks() { return ranks_; }
  [[nodiscard]] bool all_ended() const;

  /// Signals the process group of each rank that still runs.
  void signal(int number);

  /// Kills every descendant and waits until they are gone. False if one outlasts that, stuck in the kernel.
  bool end() noexcept;

 private:
  std::string program_;
  std::vector<RankProcess> ranks_;
  base::Descriptor socket_;
  pid_t keeper_ = -1;
  int was_subreaper_ = 0;
};

}  // namespace rankwise::process
