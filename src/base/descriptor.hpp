#pragma once

#include <unistd.h>

#include <string>
#include <string_view>
#include <utility>

#include "base/error.hpp"

namespace rankwise::base {

/// Owns a file descriptor, or none if the number is negative.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    other.reset();
    return *this;
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { reset(); }

  [[nodiscard]] int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

  void reset() {
    if (fd_ >= 0) {
      ::close(std::exchange(fd_, -1));
    }
  }

 private:
  int fd_;
};

/// Throws an Error that begins with `what` unless every byte was written.
inline void write_all(int fd, std::string_view bytes, const std::string& what) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(fd, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(static_cast<size_t>(written));
    } else if (errno != EINTR) {
      throw_errno(what);
    }
  }
}

/// Two connected descriptors, closed on exec and never numbered like a standard stream.
struct Channel {
  Descriptor parent;  ///< For a pipe, the reading end.
  Descriptor child;
};

/// These two functions throw Error.
Channel make_pipe();
Channel make_socket_pair(int type);

/// The bytes of one read. Empty at the end of the stream, and when a non-blocking read finds nothing.
std::string read_some(int fd);

}  // namespace rankwise::base
