#include "check/driver/piped_input.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "base/error.hpp"

namespace rankwise::check {
namespace {

constexpr size_t kMaxInputBytes = size_t{1} << 30;
constexpr int kPipeBytes = 1 << 20;

// A rank that has exited must not end this process with SIGPIPE.
ssize_t write_without_signal(int descriptor, std::string_view bytes) {
  const auto previous = std::signal(SIGPIPE, SIG_IGN);
  const ssize_t written = ::write(descriptor, bytes.data(), bytes.size());
  const int error = errno;
  (void)std::signal(SIGPIPE, previous);
  errno = error;
  return written;
}

// As read() on standard input, but leaves the bytes there.
ssize_t peek(char* buffer, size_t size) {
  if (const off_t offset = ::lseek(STDIN_FILENO, 0, SEEK_CUR); offset >= 0) {
    return ::pread(STDIN_FILENO, buffer, size, offset);
  }
  if (const ssize_t count = ::recv(STDIN_FILENO, buffer, size, MSG_PEEK); count >= 0 || errno != ENOTSOCK) {
    return count;
  }
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) {
    base::throw_errno("cannot make a pipe");
  }
  const base::Descriptor from(ends[0]);
  const base::Descriptor to(ends[1]);
  const ssize_t count = ::tee(STDIN_FILENO, to.get(), size, SPLICE_F_NONBLOCK);
  return count > 0 ? ::read(from.get(), buffer, size) : count;
}

}  // namespace

bool PipedInput::exists() {
  struct stat status{};
  return ::fstat(STDIN_FILENO, &status) == 0 &&
         (S_ISFIFO(status.st_mode) || S_ISREG(status.st_mode) || S_ISSOCK(status.st_mode));
}

void PipedInput::begin_run(const std::filesystem::path& folder, int ranks) {
  std::filesystem::create_directory(folder);
  readers_.clear();
  for (int rank = 0; rank < ranks; ++rank) {
    if (const Reader& reader = readers_.emplace_back(Reader{folder / std::to_string(rank)});
        ::mkfifo(reader.pipe.c_str(), S_IRUSR | S_IWUSR) != 0) {
      base::throw_errno("cannot make the pipe " + reader.pipe.string());
    }
  }
}

bool PipedInput::read_more(const Reader& reader) {
  std::array<char, 1 << 16> buffer{};
  if (int unread = 0; !is_wanted_ && !bytes_.empty()) {
    if (::ioctl(reader.descriptor.get(), FIONREAD, &unread) != 0 || static_cast<size_t>(unread) == reader.sent) {
      return false;
    }
    is_wanted_ = ::read(STDIN_FILENO, buffer.data(), bytes_.size()) >= 0;
  }
  if (pollfd input{STDIN_FILENO, POLLIN, 0}; has_ended_ || ::poll(&input, 1, 0) <= 0) {
    return false;
  }
  const ssize_t count =
      is_wanted_ ? ::read(STDIN_FILENO, buffer.data(), buffer.size()) : peek(buffer.data(), buffer.size());
  has_ended_ = count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR);
  bytes_.append(buffer.data(), std::max<ssize_t>(count, 0));
  if (bytes_.size() > kMaxInputBytes) {
    throw base::Error("the program reads over 1 GiB of standard input, which every run needs again; give it a file");
  }
  return count > 0;
}

// Returns whether the reader took anything.
bool PipedInput::feed(Reader& reader) {
  if (!reader.is_done && reader.descriptor.get() < 0) {
    // This fails until the rank has opened its end.
    reader.descriptor = base::Descriptor(::open(reader.pipe.c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC));
  }
  if (reader.descriptor.get() < 0) {
    return false;
  }
  if (reader.sent == bytes_.size() && !read_more(reader)) {
    reader.is_done = has_ended_;
  } else if (const ssize_t written =
                 write_without_signal(reader.descriptor.get(), std::string_view(bytes_).substr(reader.sent));
             written > 0) {
    // A larger pipe is worth its memory only once the rank has shown that it reads.
    reader.sent += written;
    if (reader.sent > kPipeBytes / 8) {
      ::fcntl(reader.descriptor.get(), F_SETPIPE_SZ, kPipeBytes);
    }
    return true;
  } else {
    reader.is_done = errno == EPIPE;
  }
  if (reader.is_done) {
    reader.descriptor.reset();
  }
  return false;
}

void PipedInput::pass_on() {
  constexpr int kMaxWrites = 64;
  for (Reader& reader : readers_) {
    for (int writes = 0; writes < kMaxWrites && feed(reader); ++writes) {
    }
  }
}

}  // namespace rankwise::check
