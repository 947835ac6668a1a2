#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "process/sandbox/file_calls.hpp"
#include "process/sandbox/redirected_files.hpp"
#include "process/sandbox/tracee.hpp"

namespace rankwise::process {

/// How a system call is changed. With nothing set, it is made as it is.
struct CallChange {
  std::optional<std::int64_t> result{};    ///< Without a `number`, the call is not made at all.
  std::optional<long> number{};            ///< Another call to make in its place.
  std::map<int, std::string> buffers{};    ///< By position: bytes for the argument to point to.
  std::map<int, std::uint64_t> numbers{};  ///< By position: the argument's new value.
};

/// Decides how each file system call of the traced threads is made to act on the program's view of the files.
class CallRedirector {
 public:
  explicit CallRedirector(RedirectPlan plan) : files_(std::move(plan)) {}

  /// Asking again about a call that has not been made gives the same answer. On any trouble, the call fails.
  CallChange redirect(const FileCall& call, const Registers& registers);

  /// The process has ended.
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
