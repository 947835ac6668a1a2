#include <algorithm>
#include <array>
#include <limits>

#include "runtime/backend/shm/reduce.hpp"

// Highway includes this file again for each instruction set, and its two headers must come in this order.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/backend/shm/sum_kernel.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace rankwise::runtime::HWY_NAMESPACE {
namespace {

using tensor::DType;

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Words = hn::RebindToUnsigned<Floats>;
using Halves = hn::Rebind<hwy::float16_t, Floats>;

/// A word of bfloat16 holds two values. Summing the lower and the upper ones apart needs no shuffle.
enum class Lanes { kFloat32, kLowerBFloat16, kUpperBFloat16, kFloat16 };

template <Lanes kLanes>
HWY_INLINE hn::Vec<Floats> load(const std::byte* data) {
  if constexpr (kLanes == Lanes::kFloat32) {
    return hn::LoadU(Floats(), reinterpret_cast<const float*>(data));
  } else if constexpr (kLanes == Lanes::kFloat16) {
    return hn::PromoteTo(Floats(), hn::LoadU(Halves(), reinterpret_cast<const hwy::float16_t*>(data)));
  } else {
    const auto words = hn::LoadU(Words(), reinterpret_cast<const std::uint32_t*>(data));
    return hn::BitCast(Floats(), kLanes == Lanes::kLowerBFloat16 ? hn::ShiftLeft<16>(words)
                                                                 : hn::And(words, hn::Set(Words(), 0xFFFF0000U)));
  }
}

template <Lanes kLanes, size_t kLeaves>
HWY_INLINE hn::Vec<Floats> subtree(const std::byte* const* inputs, size_t offset) {
  if constexpr (kLeaves == 1) {
    return load<kLanes>(inputs[0] + offset);
  } else {
    constexpr size_t kLeft = left_leaves(kLeaves);
    return hn::Add(subtree<kLanes, kLeft>(inputs, offset), subtree<kLanes, kLeaves - kLeft>(inputs + kLeft, offset));
  }
}

template <Lanes kLanes, size_t kLeaves>
HWY_INLINE hn::Vec<Floats> root(const std::byte* const* inputs, size_t offset, bool average) {
  auto sum = subtree<kLanes, kLeaves>(inputs, offset);
  if (average) {
    sum = hn::Div(sum, hn::Set(Floats(), static_cast<float>(kLeaves)));
  }
  return hn::IfThenElse(hn::Eq(sum, sum), sum, hn::Set(Floats(), std::numeric_limits<float>::quiet_NaN()));
}

/// The upper half of each word is the nearest bfloat16, ties to even.
HWY_INLINE hn::Vec<Words> round_to_upper_half(hn::Vec<Floats> values) {
  const auto bits = hn::BitCast(Words(), values);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1U));
  return hn::Add(hn::Add(bits, hn::Set(Words(), 0x7FFFU)), odd);
}

template <typename D>
HWY_INLINE void store(D lanes, hn::Vec<D> values, std::byte* output, std::byte* copy, size_t offset) {
  hn::StoreU(values, lanes, reinterpret_cast<hn::TFromD<D>*>(output + offset));
  if (copy != nullptr) {
    hn::StoreU(values, lanes, reinterpret_cast<hn::TFromD<D>*>(copy + offset));
  }
}

template <DType kType, size_t kLeaves>
size_t sum(const Operands& operands, size_t bytes, std::byte* output, std::byte* copy) {
  // A local copy, so that the compiler need not load the pointers again after each store.
  std::array<const std::byte*, kLeaves> inputs{};
  std::ranges::copy(operands.inputs, inputs.begin());
  const bool average = operands.reduction == Reduction::kAverage;
  const size_t step = hn::Lanes(Floats()) * (kType == DType::kF16 ? 2 : 4);
  size_t offset = 0;
  for (; offset + step <= bytes; offset += step) {
    if constexpr (kType == DType::kF32) {
      store(Floats(), root<Lanes::kFloat32, kLeaves>(inputs.data(), offset, average), output, copy, offset);
    } else if constexpr (kType == DType::kF16) {
      const auto sums = root<Lanes::kFloat16, kLeaves>(inputs.data(), offset, average);
      store(Halves(), hn::DemoteTo(Halves(), sums), output, copy, offset);
    } else {
      const auto lower = round_to_upper_half(root<Lanes::kLowerBFloat16, kLeaves>(inputs.data(), offset, average));
      const auto upper = round_to_upper_half(root<Lanes::kUpperBFloat16, kLeaves>(inputs.data(), offset, average));
      store(Words(), hn::Or(hn::ShiftRight<16>(lower), hn::And(upper, hn::Set(Words(), 0xFFFF0000U))), output, copy,
            offset);
    }
  }
  return offset;
}

template <DType kType>
size_t sum_any(const Operands& operands, size_t bytes, std::byte* output, std::byte* copy) {
  constexpr std::array kKernels{sum<kType, 2>, sum<kType, 3>, sum<kType, 4>, sum<kType, 5>,
                                sum<kType, 6>, sum<kType, 7>, sum<kType, 8>};
  const size_t index = operands.inputs.size() - 2;
  return index < kKernels.size() ? kKernels[index](operands, bytes, output, copy) : 0;
}

size_t sum_vectors(const Operands& operands, size_t bytes, std::byte* output, std::byte* copy) {
  switch (operands.dtype) {
    case DType::kF32:
      return sum_any<DType::kF32>(operands, bytes, output, copy);
    case DType::kBF16:
      return sum_any<DType::kBF16>(operands, bytes, output, copy);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)
    // Highway's emulated conversions do not keep infinities or round to nearest.
    case DType::kF16:
      return sum_any<DType::kF16>(operands, bytes, output, copy);
#endif
    default:
      return 0;
  }
}

}  // namespace
}  // namespace rankwise::runtime::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rankwise::runtime {

HWY_EXPORT(sum_vectors);

size_t sum_whole_vectors(const Operands& operands, size_t bytes, std::byte* output, std::byte* copy) {
  const bool sums = operands.reduction == Reduction::kSum || operands.reduction == Reduction::kAverage;
  return sums ? HWY_DYNAMIC_DISPATCH(sum_vectors)(operands, bytes, output, copy) : 0;
}

}  // namespace rankwise::runtime
#endif
