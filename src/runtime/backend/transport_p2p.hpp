#pragma once

#include "runtime/backend/backend_transport.hpp"
#include "runtime/backend/thread_pool.hpp"

namespace rankwise::runtime {

/// Sends and receives over a BackendTransport, each on a thread of its own, since Gloo's can only be waited for.
/// Thread-safe.
///
/// If the backend has tags, the two ends first exchange their calls, so that both see a mismatch. Any other backend
/// gets the message as it is, under its own rules.
class TransportP2p {
 public:
  explicit TransportP2p(BackendTransport& transport) : transport_(transport) {}

  std::shared_ptr<PendingOp> post(const TransferRequest& request, Completion completion);

  void begin_batch();
  void end_batch();

  /// Waits no longer than `timeout` for the sends so far to end.
  void drain(Timeout timeout);

  /// Waits for all transfers to fail. Call it after closing the transport.
  void stop() { pool_->stop(); }

 private:
  class PendingTransfer;
  using Batch = std::shared_future<c10::intrusive_ptr<c10d::Work>>;

  std::optional<Batch> join_batch();
  int take_slot();
  void end(const PendingTransfer& transfer);

  BackendTransport& transport_;
  std::shared_ptr<ThreadPool> pool_ = std::make_shared<ThreadPool>();
  std::mutex mutex_;
  std::condition_variable send_ended_;
  std::set<int> slots_;  ///< One for each send in progress, which picks the tags of its reply and payload.
  bool batching_ = false;
  std::optional<std::promise<c10::intrusive_ptr<c10d::Work>>> batch_end_;
  Batch batch_;
};

}  // namespace rankwise::runtime
