#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "report/report.hpp"

// What is known of a job's ranks, whether from live processes or from logs. Times are seconds on one clock.
namespace rankwise::failure {

/// An error that a rank raised or printed.
struct RankError {
  enum class Kind : std::uint8_t {
    kOwn,
    kMemory,      ///< An allocation failed.
    kComparison,  ///< A failed comparison. Its cause is `mismatch`.
    kLostPeer,    ///< A consequence: a connection closed, or a peer's failure was passed on.
    kTimeout      ///< A consequence: it waited for other ranks until the backend gave up.
  };

  Kind kind = Kind::kOwn;
  std::string text{};                ///< One line, such as "ValueError: bad record".
  std::string where{};               ///< The innermost frame, as "file:line in function".
  std::vector<std::string> stack{};  ///< Likewise, innermost first.
  std::optional<double> time{};
};

/// A call that a rank is in, or that failed under it.
struct Wait {
  std::string call{};  ///< "all_reduce #7 (gloo, group of 4)".
  std::string site{};
  std::vector<int> awaited{};  ///< Ranks that never joined it. Empty when that is unknown, or all did.
  bool certain = true;         ///< Otherwise the call is only under way, and the rank may be busy elsewhere.
  bool failed = false;
};

struct RankStatus {
  enum class End : std::uint8_t {
    kUnknown,
    kAlive,  ///< It was still there when the launcher ended the job.
    kExited,
    kSignalled
  };

  int rank = 0;
  End end = End::kUnknown;
  int status = 0;  ///< The exit status or the signal. A rank that has begun to exit counts as exited.
  std::optional<double> ended{};
  std::optional<RankError> error{};  ///< The error that it died of, or was handling when the job ended.
  /// An error that ended one of its threads. It explains why the rank is stuck, but does not show that it is.
  std::optional<RankError> thread_error{};
  std::string killed_for_memory{};  ///< The evidence, if there is any.
  bool frozen = false;              ///< Stopped by a signal or a debugger.
  bool polls = false;               ///< It sleeps and wakes in turns.
  std::optional<Wait> wait{};
  /// Where it was at its signal, its call to exit, or the job's end. Innermost first, as "file:line in function".
  std::vector<std::string> python_stack{};
  std::vector<std::string> native_stack{};  ///< Innermost first, as "function (library)".
  std::vector<std::string> last_lines{};
};

/// What a job's collectives prove: `collective`, `transport` or `race`.
struct CallFault {
  report::Finding finding{};
  std::optional<double> time{};
  std::optional<RankError> handling{};  ///< An exception that was in flight on the culprits when they made the call.
};

struct JobStatus {
  std::vector<RankStatus> ranks{};  ///< Those of which something is known, in any order.
  int world = 0;                    ///< Zero when unknown.
  bool hung = false;                ///< The launcher ended it for making no progress.
  std::optional<CallFault> fault{};
};

}  // namespace rankwise::failure
