#include "tensor/checkpoint/bitwise.hpp"

#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>

#include "tensor/compare/tiling.hpp"

namespace rankwise::tensor {
namespace {

// Smaller tiles than files usually get, so that a pair of them stays in a core's cache.
constexpr TileBudget kBitwiseBudget{.bytes = 256 << 10, .threads = 8};

/// Finds a NaN by its magnitude, which as an integer exceeds that of infinity. The inner loop has a fixed length so
/// that it is vectorised at -O2.
template <typename Bits>
bool any_exceeds(const std::byte* data, std::int64_t count, Bits infinity) {
  constexpr std::int64_t kBlock = 256;
  Bits found = 0;
  const auto test_element = [&](std::int64_t i) {
    Bits bits = 0;
    std::memcpy(&bits, data + (i * sizeof(Bits)), sizeof(Bits));
    found |= static_cast<Bits>(infinity - (bits & std::numeric_limits<Bits>::max()));
  };
  std::int64_t done = 0;
  for (; done + kBlock <= count; done += kBlock) {
    for (std::int64_t i = 0; i < kBlock; ++i) {
      test_element(done + i);
    }
  }
  for (; done < count; ++done) {
    test_element(done);
  }
  return found < 0;
}

bool has_nan(DType dtype, const std::byte* data, std::int64_t count) {
  count *= is_complex(dtype) ? 2 : 1;
  switch (part_of(dtype)) {
    case DType::kF64:
      return any_exceeds<std::int64_t>(data, count, 0x7FF0'0000'0000'0000);
    case DType::kF32:
      return any_exceeds<std::int32_t>(data, count, 0x7F80'0000);
    case DType::kBF16:
      return any_exceeds<std::int16_t>(data, count, 0x7F80);
    case DType::kF16:
      return any_exceeds<std::int16_t>(data, count, 0x7C00);
    default:
      break;
  }
  for (int value = 0; value < 256 && is_floating(dtype); ++value) {
    const auto byte = static_cast<std::byte>(value);
    if (std::isnan(load(dtype, &byte, 0)) && std::memchr(data, value, count) != nullptr) {
      return true;
    }
  }
  return false;
}

}  // namespace

BitComparison compare_bits(const TensorSource& actual, const TensorSource& expected) {
  if (numel_of(expected.shape()) == 0) {
    return {};
  }
  std::atomic<bool> nan{false};
  const bool equal = Tiling(actual, expected, kBitwiseBudget).visit([&](size_t /*thread*/, const Tile& tile) {
    if (std::memcmp(tile.actual, tile.expected, tile.count * size_of(expected.dtype())) != 0) {
      return false;
    }
    if (!nan && has_nan(expected.dtype(), tile.expected, tile.count)) {
      nan = true;
    }
    return true;
  });
  return {equal, nan};
}

}  // namespace rankwise::tensor
