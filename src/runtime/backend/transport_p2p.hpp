#pragma once

#include <condition_variable>
#include <future>

#include "runtime/backend/threads.hpp"
#include "runtime/backend/wire.hpp"

namespace rankwise::comm {

/// Sends and receives over a Wire, each on a thread of its own, since Gloo's can only be waited for. Thread-safe.
///
/// On a wire with tags, the two ends first swap their calls, so that both see a misfit. Any other backend gets the
/// message as it is, under its own rules.
class WireMail {
 public:
  explicit WireMail(Wire& wire) : wire_(wire) {}

  std::shared_ptr<Errand> post(const shm::Letter& letter, shm::Completion completion);

  void begin_batch();
  void end_batch();

  /// Waits no longer than `timeout` for the sends so far to end.
  void drain(Timeout timeout);

  /// Once the wire is closed: waits for all transfers to fail.
  void stop() { threads_->stop(); }

 private:
  class Delivery;
  using Batch = std::shared_future<c10::intrusive_ptr<c10d::Work>>;

  std::optional<Batch> join_batch();
  int take_slot();
  void end(const Delivery& delivery);

  Wire& wire_;
  std::shared_ptr<Threads> threads_ = std::make_shared<Threads>();
  std::mutex mutex_;
  std::condition_variable send_ended_;
  std::set<int> slots_;  ///< One for each send under way. It picks the tags of the reply and the payload.
  bool batching_ = false;
  std::optional<std::promise<c10::intrusive_ptr<c10d::Work>>> batch_end_;
  Batch batch_;
};

}  // namespace rankwise::comm
