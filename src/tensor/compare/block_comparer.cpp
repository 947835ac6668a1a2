#include "tensor/compare/block_comparer.hpp"

#include <algorithm>
#include <cstring>
#include <limits>

namespace rankwise::tensor {

BlockComparer::BlockComparer(DType dtype, const Tolerance& tolerance)
    : dtype_(dtype), width_(size_of(dtype)), tolerance_(tolerance), kernels_(close_kernels_for(part_of(dtype))) {
  if (kernels_.all_within == nullptr) {
    return;
  }
  rounded_atol_ = round_to(part_of(dtype), tolerance.atol);
  // The fast test uses a share of the tolerance, as a margin for rounding. If both parts of a complex number are within
  // half, so is the rounded modulus, except among subnormal numbers, which a normal atol covers.
  const bool covers_subnormals = tolerance.atol >= (dtype == DType::kC32 ? 1e-6 : 1e-30);
  const double share = is_complex(dtype) ? (covers_subnormals ? 0.5 : 0) : 1 - (8 * unit_roundoff(dtype));
  if (!overflows(tolerance.rtol)) {
    fast_rtol_ = std::min(tolerance.rtol * share, kMaxFastRtol);
    fast_atol_ = std::min(rounded_atol_ * share, kMaxFastAtol);
  }
}

// An rtol that PyTorch rounds to infinity makes the tolerance NaN where the expected value is zero.
bool BlockComparer::overflows(double rtol) const {
  const bool keeps_dtype = dtype_ == DType::kC32 || part_of(dtype_) == DType::kF64;
  return std::isinf(round_to(keeps_dtype ? part_of(dtype_) : DType::kF32, rtol));
}

std::pair<double, double> BlockComparer::passing_tolerances(const ErrorStats& total) const {
  constexpr double kNone = std::numeric_limits<double>::infinity();
  constexpr double kPrintingMargin = 1.1;
  const bool is_integer = unit_roundoff(dtype_) == 0;
  const DType floating = width_ == 1 ? DType::kF32 : dtype_;
  const double unit = unit_roundoff(is_integer ? tolerance_.integer_arithmetic.value_or(DType::kF64) : floating);
  const double margin = 1 + ((is_complex(dtype_) ? 6 : 3) * unit);
  const double rtol = total.needed_rtol * margin;
  return {overflows(tolerance_.rtol) && total.expected_zero > 0 && !is_integer ? kNone : total.needed_atol * margin,
          overflows(rtol * kPrintingMargin) ? kNone : rtol};
}

bool BlockComparer::passes_fast_test(const std::byte* actual, const std::byte* expected, std::int64_t count) const {
  if (kernels_.all_within != nullptr) {
    return kernels_.all_within(actual, expected, is_complex(dtype_) ? 2 * count : count, fast_rtol_, fast_atol_);
  }
  if (std::memcmp(actual, expected, count * width_) != 0) {
    return false;
  }
  if (!is_floating(dtype_) || tolerance_.equal_nan) {
    return true;
  }
  // Equal bytes of float8 may be NaNs.
  std::array<bool, 256> seen{};
  std::for_each_n(actual, count, [&](std::byte code) { seen[std::to_integer<size_t>(code)] = true; });
  return std::ranges::none_of(std::array<std::uint8_t, 7>{0x7D, 0x7E, 0x7F, 0x80, 0xFD, 0xFE, 0xFF}, [&](auto code) {
    const std::byte value{code};
    return seen[code] && std::isnan(load(dtype_, &value, 0));
  });
}

bool BlockComparer::all_close(const std::byte* actual, const std::byte* expected, std::int64_t count) const {
  constexpr std::int64_t kRun = 4 * Block::kCapacity;
  for (std::int64_t start = 0; start < count; start += kRun) {
    const std::int64_t end = std::min(start + kRun, count);
    if (passes_fast_test(actual + (start * width_), expected + (start * width_), end - start)) {
      continue;
    }
    Block block;
    std::array<std::uint8_t, Block::kCapacity> wrong;
    for (std::int64_t offset = start; offset < end; offset += Block::kCapacity) {
      fill(block, actual, expected, offset, end);
      if (stats(block, wrong.data()).wrong > 0) {
        return false;
      }
    }
  }
  return true;
}

void BlockComparer::fill(Block& block, const std::byte* actual, const std::byte* expected, std::int64_t offset,
                         std::int64_t end) const {
  block.count = std::min(end - offset, Block::kCapacity);
  const size_t bytes = block.count * width_;
  const std::int64_t next = std::min(offset + Block::kCapacity, end - block.count);
  block.next = {actual + (next * width_), expected + (next * width_)};
  const size_t padding = (Block::kCapacity - block.count) % Block::kPadding * width_;
  std::memcpy(block.actual.data(), actual + (offset * width_), bytes);
  std::memcpy(block.expected.data(), expected + (offset * width_), bytes);
  std::fill_n(block.actual.begin() + bytes, padding, std::byte{0});
  std::fill_n(block.expected.begin() + bytes, padding, std::byte{0});
}

ErrorStats BlockComparer::stats(const Block& block, std::uint8_t* wrong, const ErrorStats& so_far,
                                std::int64_t index) const {
  if (kernels_.stats != nullptr && !is_complex(dtype_)) {
    // Among equal differences, the one with the smallest index wins.
    const auto threshold = [&](const MaxDifference& best) {
      return best.value * (best.index < index ? 1 + 0x1p-60L : 1);
    };
    const KernelOptions options{tolerance_.rtol, rounded_atol_, tolerance_.equal_nan, threshold(so_far.absolute),
                                threshold(so_far.relative)};
    if (const auto fast = kernels_.stats(block, options, wrong)) {
      return *fast;
    }
  }
  return scalar_stats(dtype_, block, tolerance_, wrong);
}

}  // namespace rankwise::tensor
