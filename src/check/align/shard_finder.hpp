#pragma once

#include <optional>
#include <vector>

#include "check/judge/layout.hpp"
#include "check/judge/slices.hpp"

namespace rankwise::check {

/// Places one rank's parameter in one of the reference's. Keeps what it has read of those.
class ShardFinder {
 public:
  explicit ShardFinder(const std::vector<Source>& expected);

  /// By placements, or by having the same shape. The values may differ.
  [[nodiscard]] std::optional<Link> declared(const Holding& holding, size_t expected) const;

  /// By bit-equal rows or columns, when the shapes differ in one dimension. Slices that are not found, or that could
  /// be anywhere, stay unmapped. A vector takes the cut of the matrix beside it in `rank` when that has one.
  std::optional<Link> learnt(const Holding& holding, size_t expected, const RankLayout& rank);

  /// As one of the equal chunks of the reference's flat buffer, or as every n-th block of it. Among chunks with equal
  /// values, as those of a buffer of ones and zeros have, the gradient decides.
  [[nodiscard]] std::optional<Link> chunk_of_buffer(const Holding& holding, size_t expected) const;

  /// As a flat buffer, over several parameters.
  [[nodiscard]] std::vector<Link> flattened(const Holding& holding, const std::vector<size_t>& candidates) const;

  /// Whether the linked elements have equal values, and there are some.
  [[nodiscard]] bool is_exact(const Holding& holding, const Link& link) const;

  /// How alike the first gradients are over the linked elements, from 0 to 1.
  [[nodiscard]] double gradient_likeness(const Holding& holding, const Link& link) const;

  /// Gives the slices of `expected` that no rank was found to hold to the ranks that should have held them.
  void hand_out_missing(size_t expected, std::vector<RankLayout>& ranks) const;

 private:
  void set_cut(Link& link, const Holding& holding, IndexMap cut) const;
  [[nodiscard]] std::optional<IndexMap> cut_beside(const Holding& holding, size_t expected,
                                                   const RankLayout& rank) const;

  const std::vector<Source>& expected_;
  std::vector<tensor::Tensor> tensors_;
  SliceCache hashes_;
};

}  // namespace rankwise::check
