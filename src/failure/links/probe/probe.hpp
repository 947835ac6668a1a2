#pragma once

#include <c10/core/Device.h>

#include <filesystem>
#include <functional>
#include <string>

namespace c10d {
class ProcessGroup;
class Store;
}  // namespace c10d

namespace rankwise::failure::trials {

struct ProbeSettings {
  int rank = 0;
  int world = 1;
  std::string backend{};
  c10::Device device = c10::kCPU;
  /// Gets this rank's journal.
  std::filesystem::path folder{};
  /// The ranks do not share `folder`, so rank 0 fetches the others' journals through the store.
  bool collect = false;
  /// The groups' timeout, or 0. Some backends ignore it, so a rank that is twice as long in a call ends its process.
  double timeout_seconds = 0;
};

/// Runs the trials. All ranks must call it. They keep in step through `store`, and trust the backend with nothing.
///
/// `new_group` gives a group of all ranks, which the caller keeps alive. It is called again, on all ranks, when some
/// have refused a call that others made, because the old group is then out of step.
///
/// Returns false, on all ranks, if a trial lost a peer or timed out. No group should then be used, even to end it.
bool run_trials(const ProbeSettings& settings, c10d::Store& store,
                const std::function<c10d::ProcessGroup&()>& new_group);

}  // namespace rankwise::failure::trials
