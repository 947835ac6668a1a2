#include "tensor/checkpoint/bits.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <exception>
#include <limits>
#include <vector>

#include "base/threads.hpp"
#include "tensor/strided.hpp"

namespace rankwise::tensor {
namespace {

constexpr std::int64_t kTileBytes = std::int64_t{256} << 10;  // Two of them stay in a core's cache.
constexpr std::int64_t kTilesPerMegabyte = 4;
constexpr size_t kMostThreads = 8;  // Each has two tiles of its own.

/// Grows along each source's fastest dimension in turn, so that both are read in long runs.
Shape tile_for(const TensorSource& a, const TensorSource& b) {
  const Shape& shape = a.shape();
  const std::int64_t budget = kTileBytes / static_cast<std::int64_t>(size_of(a.dtype()));
  Shape tile(shape.size(), 1);
  for (bool first = true; numel_of(tile) < numel_of(shape) && 2 * numel_of(tile) <= budget; first = !first) {
    const Shape& strides = (first ? a : b).strides();
    size_t fastest = shape.size();
    for (size_t i = shape.size(); i-- > 0;) {
      if (tile[i] < shape[i] && (fastest == shape.size() || (!strides.empty() && strides[i] < strides[fastest]))) {
        fastest = i;
      }
    }
    tile[fastest] = std::min(2 * tile[fastest], shape[fastest]);
  }
  return tile;
}

/// A NaN's magnitude, read as an integer, exceeds that of infinity. Blocks of a fixed size are vectorised at -O2.
template <typename Bits>
bool exceeds(const std::byte* data, std::int64_t count, Bits infinity) {
  constexpr std::int64_t kBlock = 256;
  Bits found = 0;
  const auto look = [&](std::int64_t i) {
    Bits bits = 0;
    std::memcpy(&bits, data + (i * sizeof(Bits)), sizeof(Bits));
    found |= static_cast<Bits>(infinity - (bits & std::numeric_limits<Bits>::max()));
  };
  std::int64_t done = 0;
  for (; done + kBlock <= count; done += kBlock) {
    for (std::int64_t i = 0; i < kBlock; ++i) {
      look(done + i);
    }
  }
  for (; done < count; ++done) {
    look(done);
  }
  return found < 0;
}

bool has_nan(DType dtype, const std::byte* data, std::int64_t count) {
  count *= is_complex(dtype) ? 2 : 1;
  switch (part_of(dtype)) {
    case DType::kF64:
      return exceeds<std::int64_t>(data, count, 0x7FF0'0000'0000'0000);
    case DType::kF32:
      return exceeds<std::int32_t>(data, count, 0x7F80'0000);
    case DType::kBF16:
      return exceeds<std::int16_t>(data, count, 0x7F80);
    case DType::kF16:
      return exceeds<std::int16_t>(data, count, 0x7C00);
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

BitComparison compare_bits(const TensorSource& a, const TensorSource& b) {
  const Shape& shape = a.shape();
  if (numel_of(shape) == 0) {
    return {};
  }
  const Shape tile = tile_for(a, b);
  Shape grid(shape.size());
  for (size_t i = 0; i < shape.size(); ++i) {
    grid[i] = ((shape[i] - 1) / tile[i]) + 1;
  }
  const std::int64_t tiles = numel_of(grid);
  const size_t width = size_of(a.dtype());
  std::atomic<std::int64_t> next{0};
  std::atomic<bool> differ{false};
  std::atomic<bool> nan{false};
  const auto drain = [&] {
    std::vector<std::byte> buffer;
    for (std::int64_t index = next++; index < tiles && !differ; index = next++) {
      buffer.resize(2 * numel_of(tile) * width);
      Box box{unravel(index, grid), tile};
      for (size_t i = 0; i < shape.size(); ++i) {
        box.origin[i] *= tile[i];
        box.extent[i] = std::min(tile[i], shape[i] - box.origin[i]);
      }
      const std::int64_t count = numel_of(box.extent);
      const std::byte* mine = a.read(box, buffer.data());
      if (std::memcmp(mine, b.read(box, buffer.data() + (buffer.size() / 2)), count * width) != 0) {
        differ = true;
      } else if (!nan && has_nan(a.dtype(), mine, count)) {
        nan = true;
      }
    }
  };
  std::exception_ptr failure;
  base::on_threads(std::min(base::threads_for(tiles / kTilesPerMegabyte), kMostThreads), [&] {
    try {
      drain();
    } catch (...) {
      if (!differ.exchange(true)) {
        failure = std::current_exception();
      }
    }
  });
  if (failure) {
    std::rethrow_exception(failure);
  }
  return {!differ, nan};
}

}  // namespace rankwise::tensor
