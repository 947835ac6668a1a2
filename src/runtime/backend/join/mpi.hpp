#pragma once

#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

namespace rankwise::runtime {

/// An MPI communicator as a c10d backend, with only what BackendTransport needs: messages of bytes. Thread-safe.
class MpiBackend : public c10d::Backend {
 public:
  using c10d::Backend::Backend;

  /// Every rank's text, which must be under 512 bytes. All ranks must call it.
  virtual std::vector<std::string> all_gather_text(const std::string& own) = 0;

  /// A communicator of `ranks`, which must all call it with the same list.
  virtual c10::intrusive_ptr<MpiBackend> select(const std::vector<int>& ranks) = 0;
};

/// A copy of MPI_COMM_WORLD. Starts MPI unless the program has, and then also ends it at exit. Throws Error in a build
/// without MPI.
c10::intrusive_ptr<MpiBackend> mpi_world();

}  // namespace rankwise::runtime
