#pragma once

#include <functional>

#include "check/align/name_map.hpp"
#include "check/align/padding.hpp"

// Finds the ranks' samples among the reference's, and counts those that are missing, extra or repeated.
namespace rankwise::check {

struct ModuleCall {
  const CallEvent* event = nullptr;
  std::vector<RecordedTensor> outputs;
  /// The last module with parameters that this call ran, which tells a whole model from a pipeline stage.
  std::optional<ModulePath> last_inside;
};

/// An outermost module call with all the calls inside it, or a mark outside any call.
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

/// The samples that a pass of the actual run shares with one pass of the reference.
struct SampleMap {
  const Pass* pass = nullptr;
  IndexMap samples;  ///< The reference's index of each sample. Empty when the two passes have the same input.
  std::int64_t reference_samples = 0;
  Padding padding{};

  bool operator==(const SampleMap&) const = default;
};

/// A tensor of a reference pass.
struct Candidate {
  const Pass* pass = nullptr;
  RecordedTensor source;
};

struct SampleMatch {
  std::vector<SampleMap> sample_maps;
  size_t dim = 0;
  SliceHashes found;  ///< The reference's samples that were found.
  SliceHashes extra;  ///< The actual samples that the reference does not have.
};

/// Nothing if no candidate has the shape of `actual` in all dimensions but one, padding aside. Earlier candidates are
/// preferred.
std::optional<SampleMatch> find_samples(SliceCache& hashes, const RecordedTensor& actual,
                                        const std::vector<Candidate>& candidates);

/// How the samples that the ranks gave a model in one iteration differ from the reference's.
struct SampleMismatch {
  int iteration = 0;
  std::string name;     ///< The model's name, or its class.
  tensor::Shape shape;  ///< The shape of the reference's input.
  std::int64_t reference_samples = 0;
  std::int64_t missing = 0;  ///< The reference's samples that no rank has.
  std::int64_t extra = 0;    ///< Distinct samples that the reference does not have.
  std::vector<int> ranks_with_extra;
  bool has_mixed_rank = false;       ///< A rank with extra samples also has some of the reference's.
  std::vector<int> repeating_ranks;  ///< Ranks with samples that a lower rank has too.

  /// Whether the ranks have exactly the reference's samples, and the only fault is that they repeat each other's.
  [[nodiscard]] bool is_only_duplication() const { return missing == 0 && extra == 0; }
};

/// Counts, for each iteration and model, which of the reference's samples the ranks have seen between them.
class SampleTally {
 public:
  /// Counts one pass of `rank`, whose input in `slot` was searched for in reference passes such as `like`.
  void add(int iteration, const Pass& like, const std::string& slot, int rank, const SampleMatch& match);

  /// Compares the counts with the samples of those passes of the reference for which `counts` holds.
  std::vector<SampleMismatch> sample_mismatches(SliceCache& hashes, const std::vector<Pass>& reference,
                                                const std::function<bool(const Pass&, int iteration)>& counts) const;

 private:
  struct Count {
    std::string slot;
    size_t dim = 0;
    std::map<std::uint64_t, int> first_rank;
    std::set<std::uint64_t> extra;
    std::set<int> ranks_with_extra;
    std::set<int> matching_ranks;
    std::set<int> repeating_ranks;
    std::set<const Pass*> whole_passes;
  };
  std::map<std::pair<int, ModulePath>, Count> counts_;
};

}  // namespace rankwise::check
