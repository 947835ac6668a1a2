#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace rankwise::failure {

/// What Python's faulthandler wrote at one signal.
struct StackDump {
  struct Thread {
    std::uint64_t id = 0;  ///< Zero when the dump covers one thread only.
    bool took_the_signal = false;
    std::vector<std::string> frames{};  ///< Innermost first, as "file:line in function".
  };

  int fatal_signal = 0;
  std::vector<Thread> threads{};
};

/// The dumps among `lines`, in order. Other output may lie between them.
std::vector<StackDump> stack_dumps(const std::vector<std::string>& lines);

/// Whether a thread with these frames, innermost first, is blocked in torch.distributed.
bool waits_for_peers(const std::vector<std::string>& frames);

/// The frames of the thread that crashed, or of one that serves a remote call, or else of the main thread. Without
/// `main_thread`, the last thread of the dump is taken for the main one.
std::vector<std::string> relevant_stack(const StackDump& dump, std::uint64_t main_thread = 0);

}  // namespace rankwise::failure
