#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "process/sandbox/file_calls.hpp"
#include "process/sandbox/redirected_files.hpp"
#include "process/sandbox/tracee.hpp"

namespace rankwise::process {

/// How to change a system call. With no field set, the call is made unchanged.
struct CallChange {
  std::optional<std::int64_t> result{};    ///< The call's result. Without a `number`, no call is made.
  std::optional<long> number{};            ///< Another call to make in its place.
  std::map<int, std::string> buffers{};    ///< By position: bytes for the argument to point to.
  std::map<int, std::uint64_t> numbers{};  ///< By position: the argument's new value.
};

/// Decides how each file system call of the traced threads is made to act on the program's view of the files.
class CallRedirector {
 public:
  explicit CallRedirector(RedirectPlan plan) : files_(std::move(plan)) {}

  /// Repeating this for a call that has not been made gives the same change. Any error makes the call fail.
  CallChange redirect(const FileCall& call, const Registers& registers);

  /// Drops the state of a process that has ended.
  void forget(pid_t process);

 private:
  class Request;
  CallChange list(const Registers& registers);

  struct Listing {
    std::string folder;
    std::vector<ListedFile> files;
  };

  RedirectedFiles files_;
  std::map<std::pair<pid_t, int>, Listing> listings_;  // By process and descriptor, as of the first read.
};

}  // namespace rankwise::process
