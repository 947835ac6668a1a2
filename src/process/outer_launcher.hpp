#pragma once

#include <string>

namespace rankwise::process {

/// The identity that torchrun, mpirun, srun or PALS has given this process. Without a launcher it is rank 0 of 1.
struct LaunchedAs {
  int rank = 0;
  int world = 1;  ///< 0 if the launcher does not say.
  /// The same on all ranks of a job, but not unique: torchrun's default name and port are fixed.
  std::string job{};
  std::string host{};
};

/// Reads the environment. Throws Error if the rank is outside the world size.
LaunchedAs launched_as();

/// The same, and also throws if the world size is unknown.
LaunchedAs launched_in_known_world();

}  // namespace rankwise::process
