#pragma once

#include "failure/blame/rank_status.hpp"

namespace rankwise::failure {

/// How one rank's process ended.
struct RankExit {
  int rank = 0;
  int exit_code = 0;  ///< 0 when a signal ended the rank.
  int signal = 0;
  bool ended_by_launcher = false;
  double seconds = 0;      ///< When it ended, in Unix time.
  std::string log_tail{};  ///< The end of its output, kept in memory so that it survives a full disk.

  void set_wait_status(int status);
};

/// What a rank's exit and the end of its output tell.
RankStatus status_of_exit(const RankExit& exit);

/// How a rank ended, from a wait status other than 0. Among other ranks it may be only a victim, and no culprit.
report::Finding ending_of(int rank, int status, bool is_culprit);

}  // namespace rankwise::failure
