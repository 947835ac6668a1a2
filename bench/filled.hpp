#pragma once

#include <cstdint>
#include <vector>

#include "tensor/dtype.hpp"

// The tensor that the benchmarks of kernels read.
namespace rankwise {

inline constexpr std::int64_t kElements = std::int64_t{64} << 20U;
inline constexpr int kAbsentByte = 0x40;

/// Words that hold normal numbers below 2 in every floating dtype.
inline std::vector<std::uint64_t> filled(tensor::DType dtype, std::uint64_t seed) {
  std::vector<std::uint64_t> words(static_cast<size_t>(kElements) * tensor::size_of(dtype) / sizeof(std::uint64_t));
  for (std::uint64_t& word : words) {
    seed = (seed * 6364136223846793005U) + 1442695040888963407U;
    word = (seed & 0x807F807F807F807FU) | 0x3F803F803F803F80U;
  }
  return words;
}

}  // namespace rankwise
