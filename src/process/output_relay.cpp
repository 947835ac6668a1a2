#include "process/output_relay.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/ioctl.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <numeric>

namespace rankwise::process {
namespace {

constexpr size_t kReadBytes = 65536;
constexpr size_t kTailBytes = 8192;
constexpr int kWaitMilliseconds = 50;
constexpr size_t kMostQueuedBytes = size_t{1} << 20;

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

std::string tail_of(const std::string& text) { return text.substr(text.size() - std::min(text.size(), kTailBytes)); }

}  // namespace

/// Writes texts in order on a thread of its own, so that a slow reader cannot keep the launcher from monitoring its
/// ranks. Text for a descriptor whose reader has gone is dropped.
struct OutputRelay::Queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::pair<int, std::string>> texts;
  size_t bytes = 0;  // Includes the text that is being written.
  bool is_closed = false;

  /// Never blocks. The caller bounds the memory, by adding no more while there is no room.
  void add(int fd, std::string text) {
    if (fd >= 0 && !text.empty()) {
      const std::scoped_lock lock(mutex);
      bytes += text.size();
      texts.emplace_back(fd, std::move(text));
      changed.notify_all();
    }
  }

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

  /// Returns false if the time ran out.
  bool wait_until_at_most(size_t most, int milliseconds) {
    std::unique_lock lock(mutex);
    return changed.wait_for(lock, std::chrono::milliseconds(milliseconds), [&] { return bytes <= most; });
  }
};

void append_to_tail(std::string& tail, const std::string& bytes) { tail = tail_of(tail + bytes); }

OutputRelay::OutputRelay(std::vector<RankProcess>& ranks, int output, int errors, const std::filesystem::path& logs)
    : tails_(ranks.size()), buffer_(kReadBytes), queue_(std::make_shared<Queue>()) {
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    std::vector<base::Descriptor>& pipes = ranks[rank].pipes;
    for (size_t i = 0; i < pipes.size(); ++i) {
      Stream& stream =
          streams_.emplace_back(Stream{rank, std::move(pipes[i]), i == 0 ? output : errors, LineTagger(rank)});
      if (logs.empty()) {
        continue;
      }
      stream.log_path = logs / fmt::format("rank-{}.{}", rank, pipes.size() == 1 ? "log" : (i == 0 ? "out" : "err"));
      stream.log = base::Descriptor(open(stream.log_path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
      if (!stream.log) {
        base::throw_errno("cannot write " + stream.log_path);
      }
    }
  }
  writer_ = std::thread([queue = queue_] { queue->write_until_closed(); });
}

OutputRelay::~OutputRelay() {
  std::unique_lock lock(queue_->mutex);
  queue_->is_closed = true;
  const bool is_idle = queue_->bytes == 0;
  lock.unlock();
  queue_->changed.notify_all();
  if (is_idle) {
    writer_.join();
  } else {
    writer_.detach();
  }
}

void OutputRelay::say(std::string lines) { queue_->add(streams_.back().destination, std::move(lines)); }

std::vector<int> OutputRelay::pump(int milliseconds, const std::vector<int>& others) {
  std::vector<int> printed;
  if (!queue_->wait_until_at_most(kMostQueuedBytes, milliseconds)) {
    printed.resize(tails_.size());
    std::iota(printed.begin(), printed.end(), 0);
    return printed;
  }
  std::vector<pollfd> watched;
  const auto readable = [](int fd) { return pollfd{fd, POLLIN, 0}; };
  std::ranges::transform(streams_, std::back_inserter(watched), readable, [](const Stream& s) { return s.pipe.get(); });
  std::ranges::transform(others, std::back_inserter(watched), readable);
  poll(watched.data(), watched.size(), milliseconds);
  for (size_t i = 0; i < streams_.size(); ++i) {
    if (watched[i].revents != 0 && read_from(streams_[i]) > 0) {
      printed.push_back(streams_[i].rank);
    }
  }
  return printed;
}

void OutputRelay::catch_up() {
  for (Stream& stream : streams_) {
    // Read only the bytes that are in the pipe now, because a rank may print without end.
    int waiting = 0;
    ioctl(stream.pipe.get(), FIONREAD, &waiting);
    for (size_t done = 0, count = 1; count > 0 && done < static_cast<size_t>(waiting); done += count) {
      count = read_from(stream);
    }
  }
}

void OutputRelay::finish(const std::function<bool()>& give_up) {
  catch_up();
  for (Stream& stream : streams_) {
    std::string lines;
    stream.tagger.finish(lines);
    pass_on(stream, std::move(lines));
  }
  while (!queue_->wait_until_at_most(0, kWaitMilliseconds) && !give_up()) {
  }
}

bool OutputRelay::has_writers() const {
  return std::ranges::any_of(streams_, [](const Stream& stream) { return static_cast<bool>(stream.pipe); });
}

std::string OutputRelay::tail(int rank) const {
  std::string tail = tails_[rank];
  for (const Stream& stream : streams_) {
    tail += stream.rank == rank ? tail_of(stream.tagger.unfinished()) + "\n" : "";
  }
  return tail;
}

size_t OutputRelay::read_from(Stream& stream) {
  const ssize_t count = read(stream.pipe.get(), buffer_.data(), buffer_.size());
  std::string lines;
  if (count == 0) {
    stream.pipe.reset();
    stream.tagger.finish(lines);
  }
  const std::string_view bytes(buffer_.data(), std::max<ssize_t>(count, 0));
  if (stream.log) {
    try {
      base::write_all(stream.log.get(), bytes, "cannot write " + stream.log_path);
    } catch (const base::Error& error) {
      stream.log.reset();
      log_error_ = error.what();
    }
  }
  // A tag would hide the one that a launcher's own ranks put on their tracebacks, and one stream needs no interleaving.
  if (streams_.size() == tails_.size() && stream.destination < 0) {
    append_to_tail(tails_[stream.rank], std::string(bytes));
    return bytes.size();
  }
  lines.reserve(bytes.size() + bytes.size() / 4);
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  stream.tagger.feed(bytes, now.count(), lines);
  pass_on(stream, std::move(lines));
  return bytes.size();
}

void OutputRelay::pass_on(const Stream& stream, std::string lines) {
  append_to_tail(tails_[stream.rank], tail_of(lines));
  queue_->add(stream.destination, std::move(lines));
}

}  // namespace rankwise::process
