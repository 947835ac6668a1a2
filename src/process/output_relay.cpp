#include "process/output_relay.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <chrono>
#include <numeric>

#include "base/error.hpp"

namespace rankwise::process {
namespace {

constexpr size_t kReadBytes = 65536;
constexpr size_t kTailBytes = 8192;
constexpr int kWaitMilliseconds = 50;

std::string tail_of(const std::string& text) { return text.substr(text.size() - std::min(text.size(), kTailBytes)); }

}  // namespace

void append_to_tail(std::string& tail, const std::string& bytes) { tail = tail_of(tail + bytes); }

OutputRelay::OutputRelay(std::vector<RankProcess>& ranks, int output, int errors, const std::filesystem::path& logs)
    : tails_(ranks.size()), buffer_(kReadBytes) {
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
}

std::vector<int> OutputRelay::pump(int milliseconds, const std::vector<int>& others) {
  std::vector<int> printed;
  if (!queue_.wait_for_room(milliseconds)) {
    printed.resize(tails_.size());
    std::iota(printed.begin(), printed.end(), 0);
    return printed;
  }
  std::vector<pollfd> watched;
  watched.reserve(streams_.size() + others.size());
  for (const Stream& stream : streams_) {
    watched.push_back({stream.pipe.get(), POLLIN, 0});
  }
  for (const int fd : others) {
    watched.push_back({fd, POLLIN, 0});
  }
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
  while (!queue_.wait_until_written(kWaitMilliseconds) && !give_up()) {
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
  queue_.add(stream.destination, std::move(lines));
}

}  // namespace rankwise::process
