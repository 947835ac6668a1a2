#pragma once

#include <cstddef>
#include <cstdint>

#include "failure/links/trials/trial_list.hpp"

namespace rankwise::failure {

/// The numbers of one trial. Data that is only moved has random bits, and is never NaN or subnormal. Data that is
/// reduced is small integers, chosen so that every partial result is exact in the dtype, in any order.
class TrialValues {
 public:
  TrialValues(const TrialCase& which, int world, std::uint64_t seed);

  /// Writes element `index` of what `sender` puts into the block numbered `block`.
  void write_sent(int sender, int block, std::int64_t index, std::byte* element) const;

  /// Writes the reduction of that element over all senders.
  void write_reduced(int block, std::int64_t index, std::byte* element) const;

  /// Requires equal bits, except for an average over a world size that is no power of two, which backends round in
  /// different ways.
  [[nodiscard]] bool is_right(const std::byte* expected, const std::byte* actual) const;

 private:
  [[nodiscard]] std::uint64_t random(int sender, int block, std::int64_t index) const;
  [[nodiscard]] std::int64_t operand(int sender, int block, std::int64_t index) const;
  void write_number(double number, std::byte* part) const;

  Reduction reduction_;
  tensor::DType part_;  ///< A complex element is two parts, each treated as an element of its own.
  int parts_;
  size_t part_size_;
  int mantissa_bits_;  ///< Zero for integers.
  int world_;
  std::uint64_t seed_;
};

}  // namespace rankwise::failure
