#pragma once

#include <c10/core/Event.h>
#include <torch/version.h>

#include <atomic>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "runtime/backend/engine.hpp"
#include "runtime/backend/origin.hpp"
#include "runtime/backend/threads.hpp"

namespace rankwise::comm {

/// One call under way. Thread-safe.
///
/// Its future is made only if somebody asks for it, and is completed on a thread of its own: a callback may take
/// Python's lock or wait for a further call, and must not hold up the group meanwhile.
class Work final : public c10d::Work {
 public:
  struct Facts {
    int rank = 0;
    c10d::OpType type = c10d::OpType::UNKNOWN;
    const char* profiled_as = nullptr;
    std::optional<std::vector<at::Tensor>> profiled_inputs{};
    std::vector<at::Tensor> outputs{};
    std::uint64_t number = 0;
    Timeout timeout{};
  };

  Work(Facts&& facts, std::shared_ptr<Threads> threads);

  /// Before the Work is handed out.
  void set_errand(std::shared_ptr<Errand> errand) { errand_ = std::move(errand); }

  /// Called once. On an accelerator, the outputs are ready after what the current stream has been given so far.
  void complete(std::exception_ptr error, int source = -1);

  /// The same for a collective that still has its turn in the group's order, which it lends to the callbacks.
  void complete_in_turn(std::exception_ptr error);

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
  void hurry();
  void settle(c10::ivalue::Future& future);
  void order_current_stream();
  [[nodiscard]] std::optional<c10::Device> accelerator() const;

  std::vector<at::Tensor> outputs_;
  std::uint64_t number_;
  Timeout timeout_;
  std::shared_ptr<Threads> threads_;
  std::shared_ptr<Errand> errand_;
  Origin origin_;
  std::atomic<int> source_{-1};
  std::atomic<bool> hurried_{false};
  std::atomic<bool> succeeded_{false};  ///< And has no open future. It spares small calls the locks.
  std::optional<c10::Event> ready_;
  // Guarded by the base's mutex.
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  c10::intrusive_ptr<Work> promised_;  ///< This Work while its future is open, since the caller may keep only that.
};

/// The exception that c10d's callers expect for a failure of communication. Any other is returned as it is.
std::exception_ptr as_backend_error(const std::exception_ptr& error);

}  // namespace rankwise::comm
