#pragma once

#include <algorithm>

#include "check/noise/limits.hpp"
#include "tensor/diagnose/aligned_values.hpp"

// A tensor pair with its limit, and its error as a multiple of that.
namespace rankwise::check {

struct JudgedPair {
  const TensorPair* pair = nullptr;
  Limit limit;
  double ratio = 0;         ///< The error over the limit.
  bool is_partial = false;  ///< The ranks' copies are wrong one by one, and their sum or mean is right.

  [[nodiscard]] bool is_wrong() const { return ratio > 1; }
  /// The ranks that have a shard which is over the limit of the whole tensor.
  [[nodiscard]] std::set<int> ranks_over_limit() const {
    std::set<int> ranks;
    for (const Shard& shard : pair->shards) {
      if (limit.ratio(shard.distance) > 1) {
        ranks.insert(shard.ranks.begin(), shard.ranks.end());
      }
    }
    return ranks;
  }
  /// Whether two ranks' copies of the same elements are known to differ by more than the limit.
  [[nodiscard]] bool disagree(const Shard& copy, const Shard& other) const {
    const tensor::Distance error = distance_between_copies(copy, other).value_or(tensor::Distance{});
    return error.non_finite > 0 || std::sqrt(error.error2) > std::min(limit.row, limit.whole / 2);
  }
  [[nodiscard]] bool copies_disagree() const {
    for (const Shards& copies : pair->copies()) {
      for (size_t i = 1; i < copies.size(); ++i) {
        if (disagree(*copies[i], *copies[0])) {
          return true;
        }
      }
    }
    return false;
  }
};

/// Pairs of one iteration, in order of execution.
using JudgedPairs = std::vector<const JudgedPair*>;

inline JudgedPairs wrong_in(const JudgedPairs& iteration, Phase phase) {
  JudgedPairs wrong = iteration;
  std::erase_if(wrong, [&](const JudgedPair* judged) { return judged->pair->phase != phase || !judged->is_wrong(); });
  return wrong;
}

/// Whether `iteration` has gradients and they are all right.
inline bool gradients_are_right(const JudgedPairs& iteration) {
  return std::ranges::any_of(iteration, [](const JudgedPair* j) { return j->pair->phase == Phase::kBackward; }) &&
         wrong_in(iteration, Phase::kBackward).empty();
}

/// Whether the gradients of `iteration` are right but for a factor, which other samples or inputs would not leave them.
inline bool gradients_are_multiples(const JudgedPairs& iteration) {
  const JudgedPairs wrong = wrong_in(iteration, Phase::kBackward);
  return gradients_are_right(iteration) ||
         (std::ranges::any_of(wrong, [](const JudgedPair* j) { return j->pair->total.count > 1; }) &&
          std::ranges::all_of(wrong, [](const JudgedPair* judged) {
            const tensor::Distance& total = judged->pair->total;
            const double factor = tensor::best_factor(total);
            return factor != 0 && total.non_finite == 0 &&
                   std::sqrt(tensor::residual2_after_factor(total)) <= judged->limit.whole * std::abs(factor);
          }));
}

}  // namespace rankwise::check
