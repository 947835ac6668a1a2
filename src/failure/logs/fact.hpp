#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "failure/blame/rank_status.hpp"

namespace rankwise::failure {

/// What a message says. The names in braces are the groups that its pattern may capture. A "process" is any of {rank},
/// {ranks}, {local} and {pid}, or none; an "end" is {status}, which is negative for a signal, or {signal}.
enum class Meaning : std::uint8_t {
  kTraceback,  ///< No pattern: the line may belong to a traceback.

  kIdentity,  ///< A process has these names. {world} is the number of ranks.
  kHint,      ///< The same in a program's own words, which may be on every line.

  kEnded,         ///< A process came to an end.
  kFirstEnded,    ///< Likewise, and torchrun stops the others because of it.
  kTaskEnded,     ///< Likewise for a task, which is a rank unless it runs a launcher.
  kSubject,       ///< The lines that follow are about this process.
  kListed,        ///< The subject's end, in torchrun's summary.
  kSubjectEnded,  ///< The subject's end, in any other launcher's words.
  kSwept,         ///< Likewise, from a launcher that does not tell its own SIGKILL from another's.
  kCrashed,       ///< The writer of the line died of a {signal}.
  kStopped,       ///< The launcher ended this process.
  kOutOfMemory,   ///< This process was killed for memory.
  kTaskOutOfMemory,
  kCancelled,  ///< The job was ended from outside, as {text} says.
  kTimedOut,   ///< A harness gave up waiting.
  kFailed,     ///< Something failed, and {text} is all that is said.

  kAside,  ///< It looks like a cause and is none, as {text} explains.

  kRaisedBy,   ///< The next traceback is this process's.
  kStackOf,    ///< The next dump of stacks is this process's.
  kRelayed,    ///< The exception on this line only passes on another process's failure.
  kComplaint,  ///< The writer, or the {member} of a group, fails with {text}.
  kGrumble,    ///< Likewise, but it may survive.

  kWaitedIn,     ///< The writer timed out in call {number}, which {text} describes.
  kEnqueued,     ///< The writer has made {number} calls in {group}.
  kCalled,       ///< The writer, as {member}, made the call {text}, and another rank did not.
  kOtherCalled,  ///< The first {member} that differs from the writer made the call {text}.
  kAbsent,       ///< The writer waited in vain for {ranks}.
  kDisagreed,    ///< Calls differ, as {text} says, and who differs is not known.

  kTestBegins,   ///< {test} of {suite} in {file}, perhaps with its {outcome}.
  kTestOutcome,  ///< {outcome} of that test, or else of the current one, with {text} as its reason.
  kTestReport,   ///< The account of that test's failure follows.
  kSection,      ///< pytest's section {text} follows.
  kSessionEnds,
  kTestCommand,  ///< {text} repeats the test.
  kJobCommand,   ///< {text} started the job.
};

/// Whatever a line says of who a process is. Each number is -1 where it is unknown.
struct Who {
  int rank = -1;
  int local = -1;   ///< Among the ranks of one host.
  int label = -1;   ///< The task of srun or mpirun.
  int member = -1;  ///< Within some process group.
  std::int64_t pid = -1;
  size_t host = 0;  ///< Equal for lines that may come from one host.

  auto operator<=>(const Who&) const = default;
};

struct LogPlace {
  int file = 0;
  std::int64_t line = 0;
  std::int64_t order = 0;  ///< Counts the lines of all files.
};

/// One thing that a log says.
struct Fact {
  /// How surely a error ended its process.
  enum class Weight : std::uint8_t {
    kLauncher,   ///< It is the launcher's own.
    kLogged,     ///< The program caught it and printed it, or it ended only a thread.
    kOutermost,  ///< It reached the program's outermost frame.
    kFatal       ///< A hook, a harness or the C++ runtime says so.
  };

  Meaning meaning = Meaning::kComplaint;
  Who who{};
  LogPlace place{};
  std::int64_t writer = -1;  ///< The id of the process that wrote the line.
  std::optional<double> clock{};
  int status = 0;  ///< Negative for a signal.
  std::int64_t number = 0;
  std::string text{};
  std::string group{};
  std::vector<int> ranks{};

  RankError::Kind kind = RankError::Kind::kOwn;
  Weight weight = Weight::kFatal;
  std::vector<std::string> stack{};    ///< Innermost first.
  std::vector<std::string> message{};  ///< The lines after a error's first. The last may be another's.
};

using Facts = std::vector<Fact>;

/// A job in good health may say it too.
inline bool is_harmless(const Fact& fact) {
  return fact.meaning == Meaning::kIdentity || fact.meaning == Meaning::kAside;
}

}  // namespace rankwise::failure
