#pragma once

#include <set>

#include "runtime/rpc/outcome.hpp"
#include "runtime/rpc/roster.hpp"

namespace rankwise::rpc {

/// A call that this worker has made.
struct Call {
  int callee = 0;
  std::string function{};
  std::chrono::milliseconds timeout{};
  Take take = nullptr;
  std::shared_ptr<Outcome> outcome{};
  std::shared_ptr<void> occupation{};  ///< Held until the outcome's callbacks are posted, which take over from it.
  Clock::time_point deadline{};
};

/// The calls that await an answer. Whoever takes one out must end it, so each ends once. Thread-safe.
class Calls {
 public:
  explicit Calls(const Roster& roster);
  Calls(const Calls&) = delete;
  Calls& operator=(const Calls&) = delete;
  ~Calls();

  /// Returns the call's number. If the callee is lost, it fails the call instead.
  std::optional<std::uint64_t> add(Call call);

  /// Empty if the call has ended, or was not made to that worker.
  std::optional<Call> take(std::uint64_t number, int callee);

  /// Fails the calls to a worker, now and later. `how` is a clause such as "it has shut down".
  void lose(int callee, const std::string& how);

  /// The callee of the oldest call.
  [[nodiscard]] std::optional<int> awaited();

  void fail(const Call& call, RemoteError::Cause cause, std::string_view text) const;

 private:
  Call extract(std::map<std::uint64_t, Call>::iterator place);
  void keep_time();

  const Roster& roster_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::uint64_t, Call> calls_;
  std::set<std::pair<Clock::time_point, std::uint64_t>> deadlines_;
  std::vector<std::string> losses_;
  std::uint64_t numbers_ = 0;
  Clock::time_point alarm_{};  ///< The timer sleeps until then, so a later deadline need not wake it.
  bool stopped_ = false;
  std::thread timer_;
};

}  // namespace rankwise::rpc
