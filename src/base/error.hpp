#pragma once

#include <cerrno>
#include <stdexcept>
#include <string>
#include <system_error>

namespace rankwise::base {

/// Bad usage, or a file that cannot be read or written. The message is for the user and names the cause.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

[[noreturn]] inline void throw_errno(const std::string& what) {
  const int code = errno;
  throw Error(what + ": " + std::generic_category().message(code));
}

}  // namespace rankwise::base
