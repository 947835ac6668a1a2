#pragma once

#include <bit>
#include <span>

#include "runtime/backend/shm/call.hpp"

// Reductions of bytes on the CPU, with bits that depend only on the values.
namespace rankwise::runtime {

/// The one tree of every reduction: neighbours are paired level by level, and an unpaired node moves up unchanged. So
/// of `leaves` leaves, which must be two or more, the left subtree has the largest power of two below `leaves`.
constexpr size_t left_leaves(size_t leaves) { return std::bit_floor(leaves - 1); }

inline constexpr int kMaxLeaves = 1 << 16;

struct Operands {
  tensor::DType dtype = tensor::DType::kF32;
  Reduction reduction = Reduction::kSum;
  std::span<const std::byte* const> inputs{};  ///< The leaves, in order: at most kMaxLeaves.
  std::span<const double> factors{};           ///< One for each leaf in PREMUL_SUM.
};

/// Whether `reduce` supports the pair. Callers convert complex and 8-bit floating dtypes first.
bool reducible(tensor::DType dtype, Reduction reduction);

/// Reduces `bytes` bytes of each input into `output` and, if given, into `copy`. Either may be one of the inputs.
///
/// The bits depend on nothing but the values: not on the processor, the position of an element, or the thread's
/// flushing of denormals. Half precision is reduced in float32 and rounded once. Every NaN comes out as the positive
/// quiet one, and wins MIN and MAX. Integers wrap, and their AVG rounds toward zero. Booleans sum by "or".
void reduce(const Operands& operands, size_t bytes, std::byte* output, std::byte* copy = nullptr);

/// The common case of `reduce` in a single pass, with the whole tree in registers: SUM and AVG of 2 to 8 inputs in
/// float32, bfloat16 or float16. Returns how many leading bytes it has done, which is none in any other case.
size_t sum_whole_vectors(const Operands& operands, size_t bytes, std::byte* output, std::byte* copy);

}  // namespace rankwise::runtime
