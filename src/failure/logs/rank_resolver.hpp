#pragma once

#include <map>
#include <set>

#include "failure/logs/fact.hpp"

namespace rankwise::failure {

/// Works out the global rank behind a process id, a local rank or a task's label, from all that one job's logs say.
class Roster {
 public:
  explicit Roster(const Facts& facts);

  /// -1 if the logs do not tell.
  [[nodiscard]] int rank_of(const Who& who) const;

  /// The number of ranks, or zero if nothing states it.
  [[nodiscard]] int world() const { return world_; }

  /// Each task of srun or mpirun runs a launcher of its own, so its label and its end are no rank's.
  [[nodiscard]] bool tasks_are_launchers() const { return tasks_are_launchers_; }

  /// Ranks that had left without an error when torchrun stopped the rest.
  [[nodiscard]] const std::set<int>& departed() const { return departed_; }

 private:
  [[nodiscard]] int rank_of_local(const Who& who) const;
  void place_stopped(const Facts& facts, const Fact& first);

  std::map<std::int64_t, std::map<size_t, int>> by_pid_;  // Then by host.
  std::map<size_t, std::set<int>> first_ranks_;           // Of each host, where global and local ranks are both given.
  std::set<int> seen_;
  std::set<int> departed_;
  int world_ = 0;
  int per_host_ = 0;
  int launchers_ = 0;
  bool tasks_are_launchers_ = false;
  bool members_are_ranks_ = true;
};

}  // namespace rankwise::failure
