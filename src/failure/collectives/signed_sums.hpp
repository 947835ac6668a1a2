#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "tensor/dtype.hpp"

// The vectorised kernel of Sketcher for floating-point numbers.
namespace rankwise::failure {

/// SplitMix64's output for `counter`. It is part of the call logs' format, since all ranks must use the same.
constexpr std::uint64_t splitmix64(std::uint64_t counter) {
  std::uint64_t bits = (counter + 1) * 0x9E3779B97F4A7C15U;
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31U);
}

/// Adds `count` floating-point numbers, the first of which is at `position` in its tensor, to four sums with signs
/// that depend on the position alone, and their squares to the fifth.
void add_signed_sums(tensor::DType dtype, const std::byte* data, std::int64_t position, std::int64_t count,
                     std::array<double, 5>& totals);

}  // namespace rankwise::failure
