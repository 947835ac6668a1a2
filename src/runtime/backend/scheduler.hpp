#pragma once

#include "runtime/backend/collective_op.hpp"
#include "runtime/backend/shm/serial_queue.hpp"
#include "runtime/backend/work.hpp"

namespace rankwise::runtime {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

/// Schedules one rank's calls on an engine, and ends them when the rank leaves. Thread-safe.
class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  Scheduler(std::shared_ptr<Engine> engine, Timeout timeout) : engine_(std::move(engine)), timeout_(timeout) {}

  [[nodiscard]] const Engine& engine() const { return *engine_; }
  [[nodiscard]] Timeout timeout() const { return timeout_.load(); }
  void set_timeout(Timeout timeout) { timeout_.store(timeout); }
  [[nodiscard]] std::uint64_t calls() const { return calls_.load(); }

  /// Whether this process is a forked child of the rank, and so has neither the rank's threads nor its segment.
  [[nodiscard]] bool is_inherited() const { return fork_detector_.is_inherited(); }

  /// A `timeout` that is not positive means the group's. Unless `async`, the call has ended on return, or throws. May
  /// move from `ops`.
  WorkPtr collective(std::span<CollectiveOp> ops, c10d::OpType type, Timeout timeout, bool async);

  WorkPtr transfer(TransferRequest request, const at::Tensor& tensor, c10d::OpType type);

  void begin_batch();

  /// Returns a Work that ends when all calls since `begin_batch` have ended.
  WorkPtr end_batch();

  /// Gives calls under way `grace` to end, fails the rest, and waits for callbacks.
  void close(Timeout grace);

 private:
  class PendingCollective;

  c10::intrusive_ptr<Work> new_work(Operation operation, Work::Params&& params);

  std::shared_ptr<Engine> engine_;
  std::shared_ptr<ThreadPool> callbacks_ = std::make_shared<ThreadPool>();
  std::atomic<Timeout> timeout_;
  std::atomic<std::uint64_t> calls_{0};
  std::atomic<bool> closed_{false};
  ForkDetector fork_detector_;
  std::mutex batch_mutex_;
  std::atomic<bool> batching_{false};
  std::vector<WorkPtr> batch_;
  SerialQueue queue_;
};

}  // namespace rankwise::runtime
