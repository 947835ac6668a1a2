#pragma once

#include <memory>
#include <string>
#include <thread>

namespace rankwise::process {

/// Writes texts in order on a thread of its own, so that a slow reader cannot keep the launcher from monitoring its
/// ranks. Text for a descriptor whose reader has gone is dropped.
class OutputQueue {
 public:
  OutputQueue();
  /// Does not wait for a reader: what has not been written is lost.
  ~OutputQueue();
  OutputQueue(const OutputQueue&) = delete;
  OutputQueue& operator=(const OutputQueue&) = delete;

  /// Never blocks. The caller bounds the memory, by adding no more while there is no room.
  void add(int fd, std::string text);

  /// These two wait for at most `milliseconds`, and return false if the time ran out.
  bool wait_for_room(int milliseconds);
  bool wait_until_written(int milliseconds);

 private:
  struct State;
  std::shared_ptr<State> state_;
  std::thread writer_;
};

}  // namespace rankwise::process
