#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "check/align/name_map.hpp"
#include "check/align/tensor_pair.hpp"

// Groups a run's module calls into passes. A pass is an outermost call with all the calls inside it, or a mark outside
// any call.
namespace rankwise::check {

struct ModuleCall {
  const CallEvent* event = nullptr;
  std::vector<RecordedTensor> outputs;
  /// The last module with parameters that this call ran, which tells a whole model from a pipeline stage.
  std::optional<ModulePath> last_inside;
};

struct Pass {
  const RankLog* log = nullptr;
  std::vector<RecordedTensor> inputs;
  std::vector<ModuleCall> calls;  ///< In the order in which they returned, so the outermost is last.
  std::map<ModulePath, std::vector<size_t>> by_path;
  int ordinal = 0;  ///< The position among the rank's passes of the same module.

  [[nodiscard]] const CallEvent& root() const { return *calls.back().event; }
  /// Whether a backward pass went through this pass, which is then no evaluation or warm-up.
  [[nodiscard]] bool is_trained() const { return log->trained_passes.contains(root().id); }
};

using CallFilter = std::function<bool(const RankLog&, const CallEvent&)>;

/// The passes that returned, by rank and then in order, without the calls that `is_left_out`.
std::vector<Pass> passes_of(const Run& run, const CallFilter& is_left_out);

}  // namespace rankwise::check
