#pragma once

#include <bit>
#include <cstddef>
#include <span>

#include "runtime/backend/shm/call.hpp"

namespace rankwise::shm {

/// The one tree of every reduction: neighbours are paired level by level, and an odd one out moves up unchanged. So of
/// `leaves` leaves, which must be two or more, the left subtree has the largest power of two that is fewer.
constexpr size_t left_leaves(size_t leaves) { return std::bit_floor(leaves - 1); }

inline constexpr int kMaxLeaves = 1 << 16;

struct Operands {
  tensor::DType dtype = tensor::DType::kF32;
  Reduction reduction = Reduction::kSum;
  std::span<const std::byte* const> inputs{};  ///< The leaves, in order: at most kMaxLeaves.
  std::span<const double> factors{};           ///< One for each leaf in PREMUL_SUM.
};

/// Whether `reduce` is defined for them. It is not for complex and 8-bit floating dtypes, which callers convert.
bool reducible(tensor::DType dtype, Reduction reduction);

/// Reduces `bytes` bytes of each input into `output` and, if given, into `copy`. Either may be one of the inputs.
///
/// The bits depend on nothing but the values: not on the processor, the position of an element, or the thread's
/// flushing of denormals. Half precision is reduced in float32 and rounded once. Every NaN comes out as the positive
/// quiet one, and wins MIN and MAX. Integers wrap, and their AVG rounds toward zero. Booleans sum by "or".
void reduce(const Operands& operands, size_t bytes, std::byte* output, std::byte* copy = nullptr);

}  // namespace rankwise::shm
