#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "failure/collectives/call_log.hpp"
#include "failure/collectives/watch/c10d_op_table.hpp"

namespace rankwise::failure {

/// One call, from before the backend sees it until it is over. Thread-safe.
class WatchedCall {
 public:
  /// Summarises the data that is sent, and logs the call.
  WatchedCall(std::shared_ptr<CallLog> log, Call call, CallBuffers memory, c10::Device device);

  [[nodiscard]] const Call& call() const { return call_; }
  [[nodiscard]] const CallBuffers& memory() const { return memory_; }
  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] bool shares_group(const WatchedCall& other) const {
    return log_ == other.log_ && call_.group == other.call_.group;
  }

  /// Whether completing the call will read its buffers.
  [[nodiscard]] bool will_read_data() const { return !memory_.buffers.empty() && !is_data_invalid_ && !over_; }

  /// Notes that the program may change the buffers from now on, so that their contents say nothing about the backend.
  void invalidate_data() { is_data_invalid_ = true; }

  /// `touches_result` is false for a write to a buffer that is only sent.
  void report_race(Incident::Kind kind, std::string what, std::string site, bool touches_result);

  void block();

  /// Logs that the results may be read. `source` is the peer of a receive from any rank. Only the first call to this or
  /// to `fail` counts, and no later one returns before the first has finished with the buffers.
  void complete(int source = kEveryone);
  void fail(std::string_view error);

  /// Replaces `complete` and `fail` when the backend throws instead of starting the call.
  void withdraw(std::string_view error);

 private:
  void end(Completion completion);
  void check_sent_buffers();

  std::shared_ptr<CallLog> log_;
  Call call_;
  CallBuffers memory_;
  c10::Device device_;
  std::atomic<bool> is_data_invalid_ = false;
  std::atomic<bool> over_ = false;
  std::mutex mutex_;
  std::optional<Incident> held_race_;
};

}  // namespace rankwise::failure
