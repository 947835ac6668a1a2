#pragma once

#include <set>

#include "runtime/rpc/future_state.hpp"
#include "runtime/rpc/worker_directory.hpp"

namespace rankwise::runtime {

struct PendingCall {
  int callee = 0;
  std::string function{};
  std::chrono::milliseconds timeout{};
  Decoder take = nullptr;
  std::shared_ptr<FutureState> state{};
  std::shared_ptr<void> busy_token{};  ///< Keeps the pool busy until the future's callbacks are posted.
  Clock::time_point deadline{};
};

/// The calls that await an answer. Whoever removes one must complete it, so each completes once. Thread-safe.
class PendingCalls {
 public:
  explicit PendingCalls(const WorkerDirectory& directory);
  ~PendingCalls();

  /// Returns the call's number. If the callee is lost, it fails the call instead.
  std::optional<std::uint64_t> add(PendingCall call);

  /// Empty if the call has ended, or was not made to that worker.
  std::optional<PendingCall> take(std::uint64_t number, int callee);

  /// Fails the calls to a worker, now and later. `how` is a clause such as "it has shut down".
  void lose(int callee, const std::string& how);

  /// The callee of the oldest call.
  [[nodiscard]] std::optional<int> awaited();

  void fail(const PendingCall& call, RemoteError::Cause cause, std::string_view text) const;

 private:
  PendingCall extract(std::map<std::uint64_t, PendingCall>::iterator place);
  void run_timer();

  const WorkerDirectory& directory_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::uint64_t, PendingCall> calls_;
  std::set<std::pair<Clock::time_point, std::uint64_t>> deadlines_;
  std::vector<std::string> losses_;
  std::uint64_t numbers_ = 0;
  Clock::time_point wake_time_{};  ///< The timer sleeps until then, so a later deadline need not wake it.
  bool stopped_ = false;
  std::thread timer_;
};

}  // namespace rankwise::runtime
