#pragma once

#include <cstdint>
#include <string>

namespace rankwise::comm {

/// How `join` is to find the other ranks, going by what the launcher has put in the environment.
struct Placement {
  enum class Way : std::uint8_t {
    kSharedMemory,
    kAskMpi,  ///< MPI tells where the ranks are, and carries the traffic if that is more than one host.
    kOnlyMpi
  };

  Way way = Way::kSharedMemory;
  int rank = 0;
  int size = 1;
  std::string job{};  ///< The same on all ranks, and for no other job that is starting on this host.
};

/// Throws Error for an environment that cannot work.
Placement read_placement();

}  // namespace rankwise::comm
