#pragma once

#include <c10/core/Event.h>
#include <torch/version.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "runtime/backend/engine.hpp"
#include "runtime/backend/thread_pool.hpp"

namespace rankwise::runtime {

/// Tells whether this process is a forked child of the one that made the object. Unlike getpid, needs no system call.
class ForkDetector {
 public:
  [[nodiscard]] bool is_inherited() const { return forks_so_far() != forks_; }

 private:
  static int forks_so_far() {
    static std::atomic<int> forks{pthread_atfork(nullptr, nullptr, [] { ++forks; })};
    return forks.load(std::memory_order_relaxed);
  }

  int forks_ = forks_so_far();
};

/// One call in progress. Thread-safe.
///
/// The future is made only on request, and is completed in the thread pool: a callback may take the GIL or wait for a
/// further call, and must not block the group meanwhile.
class Work final : public c10d::Work {
 public:
  struct Params {
    int rank = 0;
    c10d::OpType type = c10d::OpType::UNKNOWN;
    const char* profiled_as = nullptr;
    std::optional<std::vector<at::Tensor>> profiled_inputs{};
    std::vector<at::Tensor> outputs{};
    std::uint64_t number = 0;
    Timeout timeout{};
  };

  Work(Params&& params, std::shared_ptr<ThreadPool> pool);

  /// Must be called before the Work is returned to the caller.
  void set_pending(std::shared_ptr<PendingOp> pending) { pending_ = std::move(pending); }

  /// Called once. On an accelerator, the outputs are ready after the work queued so far on the current stream.
  void complete(std::exception_ptr error, int source = -1);

  /// Like `complete`, for a collective that still occupies the group's queue. See callback_order.hpp.
  void complete_in_order(std::exception_ptr error);

  bool isCompleted() override;
  bool wait(Timeout timeout) override;
  void synchronize() override;
  [[nodiscard]] int sourceRank() const override { return source_.load(); }
  std::vector<at::Tensor> result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  [[nodiscard]] std::uint64_t getSequencenumber() const override { return number_; }
  [[nodiscard]] Timeout timeout() const { return timeout_; }
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
  [[nodiscard]] Timeout getTimeout() const override { return timeout_; }
#endif

 private:
  /// Returns the job that completes the future, if there is one.
  std::function<void()> end(std::exception_ptr error);
  void expedite();
  void complete_future(c10::ivalue::Future& future);
  void order_current_stream();
  [[nodiscard]] std::optional<c10::Device> accelerator() const;

  std::vector<at::Tensor> outputs_;
  std::uint64_t number_;
  Timeout timeout_;
  std::shared_ptr<ThreadPool> pool_;
  std::shared_ptr<PendingOp> pending_;
  ForkDetector fork_detector_;
  std::atomic<int> source_{-1};
  std::atomic<bool> expedited_{false};
  std::atomic<bool> succeeded_{false};  ///< Set only if no future is open. Spares small calls the locks.
  std::optional<c10::Event> ready_;
  // Guarded by the base's mutex.
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  c10::intrusive_ptr<Work> self_;  ///< Set while the future is open, since the caller may keep only the future.
};

/// Converts a failure of communication to c10::DistBackendError, which c10d's callers expect. Returns others as is.
std::exception_ptr as_backend_error(const std::exception_ptr& error);

}  // namespace rankwise::runtime
