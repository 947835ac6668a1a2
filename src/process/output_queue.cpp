#include "process/output_queue.hpp"

#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <string_view>

namespace rankwise::process {
namespace {

constexpr size_t kMostBytes = size_t{1} << 20;

void write_or_drop(int fd, std::string_view text) {
  while (!text.empty()) {
    const ssize_t count = write(fd, text.data(), text.size());
    if (count >= 0) {
      text.remove_prefix(static_cast<size_t>(count));
    } else if (errno == EAGAIN) {  // Whoever shares the descriptor may have made it non-blocking.
      pollfd writable{fd, POLLOUT, 0};
      poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return;
    }
  }
}

}  // namespace

struct OutputQueue::State {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::pair<int, std::string>> texts;
  size_t bytes = 0;  // Includes the text that is being written.
  bool is_closed = false;

  void write_until_closed() {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [&] { return is_closed || !texts.empty(); });
      if (is_closed) {
        return;
      }
      const auto [fd, text] = std::move(texts.front());
      texts.pop_front();
      lock.unlock();
      write_or_drop(fd, text);
      lock.lock();
      bytes -= text.size();
      changed.notify_all();
    }
  }

  bool wait_until_at_most(size_t most, int milliseconds) {
    std::unique_lock lock(mutex);
    return changed.wait_for(lock, std::chrono::milliseconds(milliseconds), [&] { return bytes <= most; });
  }
};

OutputQueue::OutputQueue()
    : state_(std::make_shared<State>()), writer_([state = state_] { state->write_until_closed(); }) {}

OutputQueue::~OutputQueue() {
  std::unique_lock lock(state_->mutex);
  state_->is_closed = true;
  const bool is_idle = state_->bytes == 0;
  lock.unlock();
  state_->changed.notify_all();
  if (is_idle) {
    writer_.join();
  } else {
    writer_.detach();
  }
}

void OutputQueue::add(int fd, std::string text) {
  if (fd < 0 || text.empty()) {
    return;
  }
  const std::scoped_lock lock(state_->mutex);
  state_->bytes += text.size();
  state_->texts.emplace_back(fd, std::move(text));
  state_->changed.notify_all();
}

bool OutputQueue::wait_for_room(int milliseconds) { return state_->wait_until_at_most(kMostBytes, milliseconds); }

bool OutputQueue::wait_until_written(int milliseconds) { return state_->wait_until_at_most(0, milliseconds); }

}  // namespace rankwise::process
