#pragma once

#include "failure/blame/rank_status.hpp"

namespace rankwise::failure {

/// How one rank's process ended.
struct RankExit {
  int rank = 0;
  int exit_code = 0;  ///< 0 when a signal ended the rank.
  int signal = 0;
  bool ended_by_launcher = false;
  double seconds = 0;      ///< When the rank ended, in Unix time.
  std::string log_tail{};  ///< The end of the rank's output, kept in memory so that it survives a full disk.

  void set_wait_status(int status);
};

/// A rank's status as far as its exit and the end of its output show it.
RankStatus status_of_exit(const RankExit& exit);

/// The finding for a wait status other than 0. It blames the rank only if `is_culprit`, since the rank may be a victim.
report::Finding exit_finding(int rank, int status, bool is_culprit);

}  // namespace rankwise::failure
