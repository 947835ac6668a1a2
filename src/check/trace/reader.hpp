#pragma once

#include <set>
#include <unordered_map>

#include "check/trace/events.hpp"
#include "check/trace/store.hpp"
#include "check/trace/values.hpp"

// Reads the logs of a trace. Tensors stay on disk until they are opened.
namespace rankwise::check {

/// Everything that one rank logged, up to its last complete event.
struct RankLog {
  int rank = 0;
  int world = 1;
  int job = 0;
  double started = 0;
  bool ended = false;    ///< The log has its end event, so it was not cut off.
  bool stopped = false;  ///< The recorder ended the program, which would have gone on.
  std::vector<std::string> model_types;
  std::vector<TensorEvent> tensors;
  std::unordered_map<std::string, size_t> tensor_by_key;
  std::vector<CallEvent> calls;
  std::set<int> trained_passes;
  std::map<int, std::string> backward_sources;  ///< By iteration: the line of its first call of backward().
  std::vector<StepEvent> steps;
  std::vector<NumberEvent> numbers;
  std::vector<BatchEvent> batches;
  std::vector<UncheckedEvent> unchecked;
  /// By step: the optimizers that had never stepped by its end, where that list has changed.
  std::map<int, std::vector<std::string>> unstepped;
  /// What the recorder noticed about the program, such as "dropout" or "unseeded", with the first detail of each.
  std::map<std::string, std::string> facts;

  [[nodiscard]] const TensorEvent* find(const std::string& key) const;
  [[nodiscard]] std::vector<const TensorEvent*> with_role(Role role) const;
  /// The inputs that are data: those of passes that trained, if any did, with no history in autograd.
  [[nodiscard]] std::vector<const TensorEvent*> data_inputs() const;
  /// The states of NumPy's and Python's generators after draws that may have been for data.
  [[nodiscard]] std::vector<const TensorEvent*> other_draws() const;
  /// The detail of a fact, or "".
  [[nodiscard]] std::string detail_of(const std::string& fact) const;
  /// The step that `iteration` belongs to, or that follows the last.
  [[nodiscard]] int step_of(int iteration) const;
  [[nodiscard]] bool ran_to_its_end() const { return ended && !stopped; }
};

/// The ranks of one process group, and their tensors.
struct Run {
  TensorStore store;
  int world = 1;
  std::vector<RankLog> ranks;  ///< By rank. A rank that logged nothing is left out.

  /// By hash, the files in which a repeat of the run has stored whole what this trace only has a sketch of.
  std::map<std::string, std::filesystem::path> fetched{};
  /// The sketched tensors that have been asked for whole, in that order, for a repeat to fetch.
  mutable std::vector<const TensorEvent*> wanted{};
  /// The names of tensors whose sketches had no row or column in common with those that they were held against.
  mutable std::set<std::string> incomparable{};

  [[nodiscard]] bool has_whole(const TensorEvent& event) const {
    return event.is_whole || fetched.contains(event.hash);
  }
  /// As has_whole, and adds the event to `wanted` if that is false.
  bool want_whole(const TensorEvent& event) const;
  /// The next two throw Error if a file is missing, damaged or not what the event describes. `open` needs has_whole.
  [[nodiscard]] tensor::Tensor open(const TensorEvent& event) const;
  [[nodiscard]] StoredValues values(const TensorEvent& event) const;
  [[nodiscard]] const RankLog* rank(int number) const;
  [[nodiscard]] std::vector<int> rank_numbers() const;

  /// The detail of a fact, from the lowest rank that noted it.
  [[nodiscard]] std::optional<std::string> fact(const std::string& name) const;

  /// Whether the ranks' global generators had different seeds when the model was first called.
  [[nodiscard]] bool seeds_differ() const;

  /// For each of `ranks`, the number of its data group: ranks whose loaders, or else whose models, got the same data.
  /// Groups are numbered from 0 in the order of their first ranks.
  [[nodiscard]] std::vector<int> data_groups() const;
  [[nodiscard]] int count_data_groups() const;
};

/// Throws Error for a malformed event. Skips events of an unknown kind, and keeps tensors of an unknown role.
RankLog read_log(const std::filesystem::path& file);

/// The runs in a trace, in the order in which they began. A program that spawns ranks may hold several.
std::vector<Run> read_trace(const std::filesystem::path& folder);

}  // namespace rankwise::check
