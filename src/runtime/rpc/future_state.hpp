#pragma once

#include <atomic>
#include <exception>

#include "runtime/rpc/executor.hpp"
#include "runtime/rpc/streams.hpp"

namespace rankwise::rpc {

/// Where a worker's callbacks run. Futures keep it, since they may outlive the worker.
struct Venue {
  std::shared_ptr<Executor> executor;
  Devices devices;
};

/// The state that the copies of a Future share. Thread-safe.
class Outcome {
 public:
  explicit Outcome(std::shared_ptr<const Venue> venue) : venue_(std::move(venue)) {}

  // One of these is called once. Neither blocks.
  void succeed(Value value, Ready ready);
  void fail(std::exception_ptr error);

 private:
  friend const Value& await(Outcome& outcome);
  friend bool has_ended(const Outcome& outcome);
  friend std::shared_ptr<Outcome> chain(const std::shared_ptr<Outcome>& outcome,
                                        std::function<Value(const Value&)> next);

  void end();

  std::shared_ptr<const Venue> venue_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::function<void()>> callbacks_;
  std::atomic<bool> ended_{false};  ///< It publishes the three below, which never change afterwards.
  Value value_;
  Ready ready_;
  std::exception_ptr error_;
};

}  // namespace rankwise::rpc
