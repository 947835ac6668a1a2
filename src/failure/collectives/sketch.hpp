#pragma once

#include <cstddef>
#include <span>

#include "failure/collectives/calls.hpp"

// Checks the result of a reduction from small summaries of its terms.
namespace rankwise::failure {

/// Makes the Sketch of `count` real numbers, which may come in pieces of any size and alignment.
///
/// Each of its sums weights an element by a pseudo-random function of its position, so that the sketch of a sum is
/// the sum of the sketches, and misplaced elements show. The weights are signs for floating-point numbers, and odd
/// factors for integers.
class Sketcher {
 public:
  Sketcher(tensor::DType dtype, std::int64_t count);

  void add(const std::byte* data, std::int64_t count);

  /// The sketch's norm is NaN if and only if an element is.
  [[nodiscard]] Sketch sketch() const;

 private:
  Sketch sketch_;
  std::array<std::int64_t, std::tuple_size_v<decltype(Sketch::samples)>> sampled_{};
  std::array<double, 5> totals_{};
  std::int64_t position_ = 0;
};

/// Whether `result`, of `count` elements, can be the reduction of `terms`, one from each rank. Any order of summation
/// passes, in the dtype's precision or a higher one, and so does whatever the sketches cannot decide.
bool may_be_reduction(Reduction reduction, std::span<const Sketch> terms, const Sketch& result, std::int64_t count);

}  // namespace rankwise::failure
