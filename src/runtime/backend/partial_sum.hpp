#pragma once

#include "runtime/backend/blocking_collectives.hpp"

namespace rankwise::runtime {

/// The sizes that `tensor_split` gives.
std::vector<std::int64_t> even_split(std::int64_t count, std::int64_t parts);

/// One rank's run of the leaves of one pairwise tree, held as whole subtrees. Rank r has the r-th of equal runs.
///
/// To avoid copies, a tensor that nobody else refers to is added into. Any other is only read, and must stay unchanged
/// until the sum is taken. Sums are float32 for narrower leaves. Not reusable.
class PartialSum {
 public:
  /// `sum` is ready once `work`, if there is one, has been waited for.
  struct Pending {
    at::Tensor sum;
    c10::intrusive_ptr<c10d::Work> work{};

    at::Tensor wait() &&;
  };

  PartialSum(Group group, std::int64_t leaves)
      : group_(std::move(group)),
        leaves_per_rank_(leaves / group_->getSize()),
        next_(group_->getRank() * leaves_per_rank_) {}

  /// Adds the subtree of the next `leaves` leaves, which must be a power of two that divides the number before it.
  void add(at::Tensor sum, std::int64_t leaves = 1);

  /// Copies every held tensor that others also refer to.
  void detach();

  /// Blocks unless each rank's run is one subtree.
  [[nodiscard]] Pending start_all_reduce();
  [[nodiscard]] at::Tensor all_reduce();

  /// This rank's part, as `tensor_split` cuts the first dimension.
  [[nodiscard]] at::Tensor reduce_scatter();

 private:
  struct Subtree {
    std::int64_t first;
    std::int64_t leaves;
    at::Tensor sum;
  };

  static void push(std::vector<Subtree>& subtrees, Subtree subtree);
  static at::Tensor root_of(std::vector<Subtree> subtrees);
  at::Tensor sum_own_part(const std::vector<std::int64_t>& sizes);
  [[nodiscard]] bool is_tree_over_ranks() const;

  Group group_;
  std::int64_t leaves_per_rank_;
  std::int64_t next_;
  std::vector<Subtree> subtrees_;
};

}  // namespace rankwise::runtime
