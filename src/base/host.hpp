#pragma once

#include <unistd.h>

#include <array>
#include <cstdlib>
#include <string>

namespace rankwise::base {

/// The value of an environment variable, or "" if it is not set.
inline std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

inline std::string host_name() {
  std::array<char, 256> name{};
  return ::gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "unknown";
}

/// Removes the file in /dev/shm that LLVM's and Intel's OpenMP leave when a process ends without its exit handlers.
inline void remove_openmp_registration(pid_t ended) {
  ::unlink(("/dev/shm/__KMP_REGISTERED_LIB_" + std::to_string(ended) + "_" + std::to_string(::getuid())).c_str());
}

}  // namespace rankwise::base
