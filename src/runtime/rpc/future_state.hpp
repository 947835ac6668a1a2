#pragma once

#include <atomic>
#include <exception>

#include "runtime/backend/thread_pool.hpp"
#include "runtime/rpc/streams.hpp"

namespace rankwise::runtime {

/// Where a worker's callbacks run. Futures share ownership, since they may outlive the worker.
struct CallbackContext {
  std::shared_ptr<ThreadPool> pool;
  Devices devices;
};

/// The state that the copies of a Future share. Thread-safe.
class FutureState {
 public:
  explicit FutureState(std::shared_ptr<const CallbackContext> context) : context_(std::move(context)) {}

  // Exactly one of these two is called, once. Neither blocks.
  void succeed(AnyValue value, ReadyEvents ready);
  void fail(std::exception_ptr error);

 private:
  friend const AnyValue& await(FutureState& state);
  friend bool has_ended(const FutureState& state);
  friend std::shared_ptr<FutureState> chain(const std::shared_ptr<FutureState>& state,
                                            std::function<AnyValue(const AnyValue&)> next);

  void end();

  std::shared_ptr<const CallbackContext> context_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::function<void()>> callbacks_;
  std::atomic<bool> ended_{false};  ///< Publishes the three members below, which never change afterwards.
  AnyValue value_;
  ReadyEvents ready_;
  std::exception_ptr error_;
};

}  // namespace rankwise::runtime
