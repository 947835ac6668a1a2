#pragma once

#include <map>
#include <set>

#include "failure/logs/fact.hpp"

namespace rankwise::failure {

/// Works out the global rank behind a process id, a local rank or a task's label, from all that one job's logs say.
class RankResolver {
 public:
  explicit RankResolver(const Facts& facts);

  /// -1 if the logs do not tell.
  [[nodiscard]] int rank_of(const ProcessRef& process) const;

  /// The number of ranks, or zero if nothing states it.
  [[nodiscard]] int world() const { return world_; }

  /// Whether each task of srun or mpirun runs a launcher, so that a task's label and exit status belong to no rank.
  [[nodiscard]] bool tasks_are_launchers() const { return tasks_are_launchers_; }

  /// Ranks that had left without an error when torchrun stopped the rest.
  [[nodiscard]] const std::set<int>& exited_early() const { return exited_early_; }

 private:
  [[nodiscard]] int rank_of_local(const ProcessRef& process) const;
  void resolve_stopped(const Facts& facts, const Fact& first);

  std::map<std::int64_t, std::map<size_t, int>> by_pid_;  // By process id, then by host.
  std::map<size_t, std::set<int>> first_ranks_;  // By host: global rank minus local rank, where a line has both.
  std::set<int> seen_;
  std::set<int> exited_early_;
  int world_ = 0;
  int per_host_ = 0;
  int launchers_ = 0;
  bool tasks_are_launchers_ = false;
  bool members_are_ranks_ = true;
};

}  // namespace rankwise::failure
