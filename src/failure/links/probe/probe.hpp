#pragma once

#include <c10/core/Device.h>

#include <filesystem>
#include <functional>
#include <string>

namespace c10d {
class ProcessGroup;
class Store;
}  // namespace c10d

// Runs the trials of `rankwise links` on one rank.
namespace rankwise::failure {

struct ProbeSettings {
  int rank = 0;
  int world = 1;
  std::string backend{};
  c10::Device device = c10::kCPU;
  /// The folder for this rank's results.
  std::filesystem::path folder{};
  /// The ranks do not share `folder`, so rank 0 fetches the others' results through the store.
  bool collect = false;
  /// The groups' timeout, or 0. Some backends ignore it, so a rank ends itself after twice this long in one call.
  double timeout_seconds = 0;
};

/// All ranks must call this. They keep in step through `store`, and never rely on the backend under test.
///
/// `new_group` makes a group of all ranks, which the caller keeps alive. It is called again, on all ranks, when some
/// have refused a call that others made, because the old group is then out of step.
///
/// Returns false, on all ranks, if a trial lost a peer or timed out. No group should then be used, even to end it.
bool run_trials(const ProbeSettings& settings, c10d::Store& store,
                const std::function<c10d::ProcessGroup&()>& new_group);

}  // namespace rankwise::failure
