#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>

#include "runtime/backend/shm/call.hpp"

namespace rankwise::shm {

inline constexpr int kAnySource = -1;

/// A send or a receive, as a rank asks for it.
struct Letter {
  Call call{};  ///< Of kSend or kReceive.
  int peer = kAnySource;
  int tag = 0;
  Bytes bytes{};
  Timeout timeout{};  ///< Counts from when somebody begins to wait.
};

/// Called once, by any thread and with no lock held. It must not throw or block.
using Completion = std::function<void(int peer, std::exception_ptr error)>;

/// A Letter on its way. All but `finished` is guarded by its Mailbox's mutex.
struct Transfer {
  Letter letter{};
  Completion completion{};
  std::exception_ptr error{};
  Clock::time_point deadline = Clock::time_point::max();
  std::uint64_t number = 0;  ///< Of a send, among those to its peer.
  size_t moved = 0;
  bool announced = false;  ///< A send's envelope is written.
  bool written = false;    ///< So is all of its payload.
  bool matched = false;
  std::atomic<bool> finished{false};
};

using TransferPtr = std::shared_ptr<Transfer>;

}  // namespace rankwise::shm
