#pragma once

#include "check/align/parameter_layout.hpp"
#include "check/align/slices.hpp"

// The ways to find a rank's parameter inside a parameter of the reference.
namespace rankwise::check {

/// Each `index` is that of a parameter in `reference`, whose slice hashes the finder caches. Sketches that are not
/// enough for a search are added to `unaligned`.
class ShardFinder {
 public:
  ShardFinder(const std::vector<RecordedTensor>& reference, std::vector<RecordedTensor>& unaligned)
      : reference_(reference), unaligned_(unaligned) {}

  /// Matches declared placements or equal shapes. The values may differ.
  [[nodiscard]] std::optional<ShardMap> by_placement(const LocalParameter& parameter, size_t index) const;

  /// Matches bit-equal rows or columns, when the shapes differ in one dimension. Slices that are not found, or that
  /// could be anywhere, stay unmapped. A vector takes the split of a matrix of the same module, if there is one.
  std::optional<ShardMap> by_slices(const LocalParameter& parameter, size_t index, const RankLayout& rank);

  /// Matches one of the equal chunks of the reference's flat buffer, or every n-th block of it. Among chunks with equal
  /// values, as in a buffer of ones and zeros, the gradient decides.
  [[nodiscard]] std::optional<ShardMap> by_chunk(const LocalParameter& parameter, size_t index) const;

  /// Matches a flat buffer with runs of several parameters.
  [[nodiscard]] std::vector<ShardMap> by_flat_search(const LocalParameter& parameter,
                                                     const std::vector<size_t>& candidates) const;

  /// Whether some elements are mapped, and all of them have equal values.
  [[nodiscard]] bool is_exact(const LocalParameter& parameter, const ShardMap& mapping) const;

  /// The cosine between the first non-zero gradients over the mapped elements, or 0 if it is negative or unknown.
  [[nodiscard]] double gradient_similarity(const LocalParameter& parameter, const ShardMap& mapping) const;

  /// Assigns the reference's slices that no rank was found to hold to the ranks that should hold them, as a guess.
  void assign_missing_slices(size_t index, std::vector<RankLayout>& ranks) const;

 private:
  [[nodiscard]] const tensor::Shape& shape_of(size_t index) const { return reference_[index].event->shape; }
  void set_indices(ShardMap& mapping, const LocalParameter& parameter, IndexMap indices) const;
  [[nodiscard]] std::optional<IndexMap> indices_of_sibling(const LocalParameter& parameter, size_t index,
                                                           const RankLayout& rank) const;

  const std::vector<RecordedTensor>& reference_;
  std::vector<RecordedTensor>& unaligned_;
  SliceCache hashes_;
};

}  // namespace rankwise::check
