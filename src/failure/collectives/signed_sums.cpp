#include "failure/collectives/signed_sums.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <vector>

// Highway includes this file again for each instruction set, and its two headers must come in this order.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "failure/collectives/signed_sums.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace rankwise::failure::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// A column of a block takes its signs from one random word, four bits a row, whatever the width of the vectors.
constexpr std::int64_t kColumns = 8;
constexpr std::int64_t kRows = 16;
constexpr std::int64_t kBlock = kColumns * kRows;

const std::vector<float>& every_float16() {
  static const auto* const kValues = [] {
    auto* values = new std::vector<float>(size_t{1} << 16U);  // Never freed: backends' threads outlive main().
    for (size_t i = 0; i < values->size(); ++i) {
      const auto bits = static_cast<std::uint16_t>(i);
      (*values)[i] =
          static_cast<float>(tensor::load(tensor::DType::kF16, reinterpret_cast<const std::byte*>(&bits), 0));
    }
    return values;
  }();
  return *kValues;
}

template <typename T>
HWY_INLINE T element(const std::byte* data, std::int64_t index) {
  T value;
  std::memcpy(&value, data + (index * sizeof(T)), sizeof(T));
  return value;
}

HWY_INLINE void widen(tensor::DType dtype, const std::byte* HWY_RESTRICT data, std::int64_t count,
                      double* HWY_RESTRICT wide) {
  if (dtype == tensor::DType::kF32) {
    for (std::int64_t i = 0; i < count; ++i) {
      wide[i] = element<float>(data, i);
    }
  } else if (dtype == tensor::DType::kBF16) {
    for (std::int64_t i = 0; i < count; ++i) {
      wide[i] = std::bit_cast<float>(std::uint32_t{element<std::uint16_t>(data, i)} << 16U);
    }
  } else if (dtype == tensor::DType::kF16) {
    const float* values = every_float16().data();
    for (std::int64_t i = 0; i < count; ++i) {
      wide[i] = values[element<std::uint16_t>(data, i)];
    }
  } else if (dtype == tensor::DType::kF64) {
    std::memcpy(wide, data, count * sizeof(double));
  } else {
    for (std::int64_t i = 0; i < count; ++i) {
      wide[i] = tensor::load(dtype, data, i);
    }
  }
}

template <typename D, typename V, typename Bits>
HWY_INLINE void add_with_sign(D d, V values, Bits signs, V& sum) {
  sum = hn::Add(sum, hn::Xor(values, hn::And(hn::BitCast(d, signs), hn::SignBit(d))));
}

void add_blocks(tensor::DType dtype, const std::byte* data, std::int64_t position, std::int64_t count, double* totals) {
  const hn::CappedTag<double, kColumns> d;
  const hn::RebindToUnsigned<decltype(d)> words;
  const auto width = static_cast<std::int64_t>(tensor::size_of(dtype));
  auto first = hn::Zero(d);
  auto second = hn::Zero(d);
  auto third = hn::Zero(d);
  auto fourth = hn::Zero(d);
  auto squares = hn::Zero(d);
  alignas(64) std::array<double, kBlock> block;
  alignas(64) std::array<std::uint64_t, kColumns> random;
  for (const std::int64_t end = position + count; position < end;) {
    const std::int64_t skipped = position % kBlock;
    const std::int64_t taken = std::min(kBlock - skipped, end - position);
    for (std::int64_t column = 0; column < kColumns; ++column) {
      random[column] = splitmix64((position / kBlock * kColumns) + column);
    }
    if (taken < kBlock) {
      block.fill(0);
    }
    widen(dtype, data, taken, block.data() + skipped);
    for (size_t column = 0; column < kColumns; column += hn::Lanes(d)) {
      auto signs = hn::Load(words, random.data() + column);
      for (size_t row = 0; row < kRows; ++row) {
        const auto values = hn::Load(d, block.data() + (row * kColumns) + column);
        add_with_sign(d, values, signs, first);
        // No shift waits for another, which would bound the speed.
        add_with_sign(d, values, hn::ShiftLeft<1>(signs), second);
        add_with_sign(d, values, hn::ShiftLeft<2>(signs), third);
        add_with_sign(d, values, hn::ShiftLeft<3>(signs), fourth);
        signs = hn::ShiftLeft<4>(signs);
        squares = hn::MulAdd(values, values, squares);
      }
    }
    position += taken;
    data += taken * width;
  }
  totals[0] += hn::GetLane(hn::SumOfLanes(d, first));
  totals[1] += hn::GetLane(hn::SumOfLanes(d, second));
  totals[2] += hn::GetLane(hn::SumOfLanes(d, third));
  totals[3] += hn::GetLane(hn::SumOfLanes(d, fourth));
  totals[4] += hn::GetLane(hn::SumOfLanes(d, squares));
}

}  // namespace
}  // namespace rankwise::failure::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rankwise::failure {

HWY_EXPORT(add_blocks);

void add_signed_sums(tensor::DType dtype, const std::byte* data, std::int64_t position, std::int64_t count,
                     std::array<double, 5>& totals) {
  HWY_DYNAMIC_DISPATCH(add_blocks)(dtype, data, position, count, totals.data());
}

}  // namespace rankwise::failure
#endif
