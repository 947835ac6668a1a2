#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "check/align/passes.hpp"
#include "check/align/slices.hpp"

// Finds the ranks' samples among the reference's, and counts those that are missing, extra or repeated.
namespace rankwise::check {

/// The samples that a pass of the actual run shares with one pass of the reference.
struct SampleMap {
  const Pass* pass = nullptr;
  IndexMap samples;  ///< The reference's index of each sample. Empty when the two passes have the same input.
  std::int64_t reference_samples = 0;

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

/// Caches the slice hashes of the tensors that it has searched.
class SampleFinder {
 public:
  /// Nothing if no candidate has the shape of `actual` in all dimensions but one. Earlier candidates are preferred.
  std::optional<SampleMatch> find(const RecordedTensor& actual, const std::vector<Candidate>& candidates);
  const SliceHashes& hashes(const RecordedTensor& source, size_t dim) { return hashes_.of(source, dim); }

 private:
  std::optional<SampleMatch> find_along(const RecordedTensor& actual, std::vector<Candidate> candidates, size_t dim);

  SliceCache hashes_;
};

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
  std::vector<SampleMismatch> sample_mismatches(SampleFinder& finder, const std::vector<Pass>& reference,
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
