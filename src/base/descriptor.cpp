#include "base/descriptor.hpp"

#include <fcntl.h>
#include <sys/socket.h>

#include <array>

namespace rankwise::base {
namespace {

// A command started with a standard stream closed would otherwise lose the descriptor when a child redirects it.
Descriptor above_standard_streams(const Descriptor& original) {
  Descriptor moved(fcntl(original.get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
  if (!moved) {
    throw_errno("cannot duplicate a descriptor");
  }
  return moved;
}

Channel channel_of(const std::array<int, 2>& ends) {
  const Descriptor parent(ends[0]);
  const Descriptor child(ends[1]);
  return {above_standard_streams(parent), above_standard_streams(child)};
}

}  // namespace

Channel make_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) {
    throw_errno("cannot create a pipe");
  }
  return channel_of(ends);
}

Channel make_socket_pair(int type) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw_errno("cannot create a socket pair");
  }
  return channel_of(ends);
}

std::string read_some(int fd) {
  std::array<char, 65536> bytes;
  const ssize_t count = TEMP_FAILURE_RETRY(read(fd, bytes.data(), bytes.size()));
  return {bytes.data(), count > 0 ? static_cast<size_t>(count) : 0};
}

}  // namespace rankwise::base
