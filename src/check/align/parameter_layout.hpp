#pragma once

#include "check/align/name_map.hpp"
#include "check/align/tensor_pair.hpp"

// Where each rank's parameters lie in the reference's, inferred from placements, names and initial values.
namespace rankwise::check {

/// Which elements of one of the reference's parameters a rank's parameter holds.
struct ShardMap {
  size_t index = 0;  ///< Into ParameterLayout::reference.
  Spans spans;
  /// For a split along one dimension: that dimension, and the reference's index of each slice.
  size_t dim = 0;
  IndexMap indices;
  bool guessed = false;
};

/// One parameter of one rank of the actual run.
struct LocalParameter {
  RecordedTensor initial;
  std::vector<ShardMap> mappings;
};

struct RankLayout {
  const RankLog* log = nullptr;
  std::vector<LocalParameter> parameters;
  NameMap name_map;
  bool has_every_name = false;  ///< The rank has exactly the reference's parameter names, so none was renamed.
};

struct ParameterLayout {
  /// The reference's parameters or shards, each once however many ranks have a copy.
  std::vector<RecordedTensor> reference;
  std::vector<RankLayout> ranks;
  std::vector<RecordedTensor> unaligned;  ///< As in Comparison.
  bool paired = false;  ///< The runs have one layout, so each rank is compared with the same rank of the reference.
};

ParameterLayout infer_layout(const Run& reference, const Run& actual);

/// A rank's initial weights, each with a text that is equal for its copies on other ranks. Two ranks' shards of a
/// constant have equal values, so the text covers all parameters of the weight's module.
std::vector<std::pair<const TensorEvent*, std::string>> with_copy_keys(const RankLog& log);

/// The event of `role` in `iteration` for the parameter whose initial value is `initial`. With `unclipped`, the
/// gradient before clipping, which is the gradient itself if nothing was clipped.
const TensorEvent* parameter_event(const RecordedTensor& initial, Role role, int iteration, bool unclipped = false);

/// Whether the optimizer that steps in `iteration` holds the parameter, and has a gradient for it.
bool has_held_gradient(const RecordedTensor& initial, int iteration);

/// The last weights that were recorded up to the end of `iteration`.
const TensorEvent& weights_at(const RecordedTensor& initial, int iteration);

inline ModulePath path_of(const TensorEvent& event) { return {event.model, event.name}; }

}  // namespace rankwise::check
