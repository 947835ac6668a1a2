#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "failure/collectives/call_log.hpp"
#include "failure/collectives/watch/c10d_op_table.hpp"

namespace rankwise::failure {

/// One call, from before the backend sees it until it is over. Thread-safe.
class Flight {
 public:
  /// Looks at what is sent, and logs the call.
  Flight(std::shared_ptr<CallLog> log, Call call, Cargo cargo, c10::Device device);

  [[nodiscard]] const Call& call() const { return call_; }
  [[nodiscard]] const Cargo& cargo() const { return cargo_; }
  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] bool shares_group(const Flight& other) const {
    return log_ == other.log_ && call_.group == other.call_.group;
  }

  /// Whether the end of the call has data to look at.
  [[nodiscard]] bool wants_look() const { return !cargo_.buffers.empty() && !exposed_ && !over_; }

  /// From now on the program may have changed the buffers, so what they hold says nothing about the backend.
  void expose() { exposed_ = true; }

  /// `touches_result` is false for a write to a buffer that is only sent.
  void report_race(Incident::Kind kind, std::string what, std::string site, bool touches_result);

  void block();

  /// The results may be read. `source` is the peer of a receive from any rank. Only the first of this and `fail`
  /// counts, and neither returns before that one has finished with the buffers.
  void land(int source = kEveryone);
  void fail(std::string_view error);

  /// In place of either, when the backend throws instead of starting the call.
  void withdraw(std::string_view error);

 private:
  void end(Completion completion);
  void check_sent_buffers();
  void report_held_race();

  std::shared_ptr<CallLog> log_;
  Call call_;
  Cargo cargo_;
  c10::Device device_;
  std::atomic<bool> exposed_ = false;
  std::atomic<bool> over_ = false;
  std::mutex mutex_;
  std::optional<Incident> held_race_;
};

}  // namespace rankwise::failure
