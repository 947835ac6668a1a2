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
    kComparison,  ///< A failed comparison of tensors, reported with the cause `mismatch`.
    kLostPeer,    ///< A consequence: a connection closed, or a peer's failure was passed on.
    kTimeout      ///< A consequence: the backend gave up waiting for other ranks.
  };

  Kind kind = Kind::kOwn;
  std::string text{};                ///< One line, such as "ValueError: bad record".
  std::string where{};               ///< The innermost frame, as "file:line in function".
  std::vector<std::string> stack{};  ///< All frames in that form, innermost first.
  std::optional<double> time{};
};

/// A call that a rank is waiting in, or that failed while the rank waited.
struct Wait {
  std::string call{};  ///< "all_reduce #7 (gloo, group of 4)".
  std::string site{};
  std::vector<int> awaited{};  ///< Ranks that never joined the call. Empty if all did, or if unknown.
  bool certain = true;         ///< If false, the call is only under way, and the rank may be busy elsewhere.
  bool failed = false;
};

struct RankStatus {
  enum class End : std::uint8_t {
    kUnknown,
    kAlive,  ///< The rank was still running when the launcher ended the job.
    kExited,
    kSignalled
  };

  int rank = 0;
  End end = End::kUnknown;
  int status = 0;  ///< The exit status or the signal. A rank that has begun to exit counts as exited.
  std::optional<double> ended{};
  std::optional<RankError> error{};  ///< The error that the rank died of, or was handling when the job ended.
  /// An error that ended one of the rank's threads. It can explain a hang, but is no evidence of one.
  std::optional<RankError> thread_error{};
  std::string killed_for_memory{};  ///< The evidence of a kill for memory, or empty.
  bool frozen = false;              ///< Stopped by a signal or a debugger.
  bool was_exiting = false;         ///< The signal came after the last line of the Python program.
  bool polls = false;               ///< The rank sleeps and wakes in turns, as a polling loop does.
  std::optional<Wait> wait{};
  /// The stack at the rank's signal, its call to exit, or the job's end. Innermost first, as "file:line in function".
  std::vector<std::string> python_stack{};
  std::vector<std::string> native_stack{};  ///< Innermost first, as "function (library)".
  std::vector<std::string> last_lines{};
};

/// A fault that the job's logged calls show. Its cause is `collective`, `transport` or `race`.
struct CallFault {
  report::Finding finding{};
  std::optional<double> time{};
  std::optional<RankError> handling{};  ///< An exception that was in flight on the culprits when they made the call.
};

struct JobStatus {
  std::vector<RankStatus> ranks{};  ///< The ranks of which something is known, in any order.
  int world = 0;                    ///< Zero when unknown.
  bool hung = false;                ///< The launcher ended the job for making no progress.
  std::optional<CallFault> fault{};
};

}  // namespace rankwise::failure
