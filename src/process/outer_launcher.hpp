#pragma once

#include <string>

namespace rankwise::process {

/// What torchrun, mpirun or srun has told this process. With none of them it is rank 0 of 1.
struct LaunchedAs {
  int rank = 0;
  int world = 1;
  /// Equal on all ranks of a job. Two jobs may have the same, since torchrun's default name and port are fixed.
  std::string job{};
  std::string host{};
};

/// Throws Error if the rank is not one of the world's.
LaunchedAs launched_as();

}  // namespace rankwise::process
