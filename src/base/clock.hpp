#pragma once

#include <chrono>

namespace rankwise::base {

/// The clock of all evidence, so that the events of different processes can be put in order.
inline double unix_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace rankwise::base
