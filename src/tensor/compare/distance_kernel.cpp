#include "tensor/compare/distance_kernel.hpp"

#include <algorithm>
#include <limits>

// Highway includes this file again for each instruction set, and its two headers must come in this order.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/compare/distance_kernel.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace rankwise::tensor::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <DType kType>
constexpr std::int64_t kWidth = kType == DType::kF64 ? 8 : (kType == DType::kF32 ? 4 : 2);

template <typename T, typename D>
HWY_INLINE auto load_as(D /*lanes*/, const std::byte* data) {
  // Loaded as integers: Highway reads a 16-bit float through a struct member, which needs an aligned address.
  using Bits = hwy::MakeUnsigned<T>;
  return hn::BitCast(hn::Rebind<T, D>(), hn::LoadU(hn::Rebind<Bits, D>(), reinterpret_cast<const Bits*>(data)));
}

// All arithmetic is in double, where the square of any float32 neither underflows nor overflows.
template <DType kType, typename D>
HWY_INLINE hn::Vec<D> widen(D d, const std::byte* data) {
  [[maybe_unused]] const hn::Rebind<float, D> floats;
  [[maybe_unused]] const hn::Rebind<std::uint32_t, D> words;
  if constexpr (kType == DType::kF64) {
    return load_as<double>(d, data);
  } else if constexpr (kType == DType::kF32) {
    return hn::PromoteTo(d, load_as<float>(d, data));
  } else if constexpr (kType == DType::kBF16) {
    const auto bits = hn::ShiftLeft<16>(hn::PromoteTo(words, load_as<std::uint16_t>(d, data)));
    return hn::PromoteTo(d, hn::BitCast(floats, bits));
  } else {
    auto values = hn::PromoteTo(floats, load_as<hwy::float16_t>(d, data));
#if !HWY_ARCH_X86 || HWY_TARGET > HWY_AVX2 || defined(HWY_DISABLE_F16C)
    // Highway's emulated conversion may turn infinities and NaNs into numbers above the largest float16.
    values = hn::IfThenElse(hn::Gt(hn::Abs(values), hn::Set(floats, 65504.0F)),
                            hn::Set(floats, std::numeric_limits<float>::quiet_NaN()), values);
#endif
    return hn::PromoteTo(d, values);
  }
}

template <DType kType, typename D, typename V>
HWY_INLINE void accumulate(D d, const std::byte* actual, const std::byte* expected, std::int64_t index, V& error2,
                           V& expected2, V& drift) {
  const V reference = widen<kType>(d, expected + (index * kWidth<kType>));
  const V error = hn::Sub(widen<kType>(d, actual + (index * kWidth<kType>)), reference);
  error2 = hn::MulAdd(error, error, error2);
  expected2 = hn::MulAdd(reference, reference, expected2);
  drift = hn::MulAdd(error, reference, drift);
}

template <typename D>
HWY_INLINE double sum_lanes(D d, hn::Vec<D> values) {
  return hn::GetLane(hn::SumOfLanes(d, values));
}

template <DType kType>
Distance measure(const std::byte* actual, const std::byte* expected, std::int64_t rows, std::int64_t length) {
  const hn::ScalableTag<double> d;
  const hn::CappedTag<double, 1> one;
  const auto lanes = static_cast<std::int64_t>(hn::Lanes(d));
  Distance result;
  // The drift is summed over all rows at once, which saves short rows a third of their sums across lanes.
  auto drift = hn::Zero(d);
  auto odd_drift = hn::Zero(d);
  auto tail_drift = hn::Zero(one);
  for (std::int64_t i = 0, end = length; end <= rows * length; end += length) {
    double row_error2 = 0;
    double row_expected2 = 0;
    if (length >= lanes) {
      // Two sets of sums hide the latency of the multiply-add.
      auto error2 = hn::Zero(d);
      auto expected2 = hn::Zero(d);
      auto odd_error2 = hn::Zero(d);
      auto odd_expected2 = hn::Zero(d);
      for (; i + (2 * lanes) <= end; i += 2 * lanes) {
        accumulate<kType>(d, actual, expected, i, error2, expected2, drift);
        accumulate<kType>(d, actual, expected, i + lanes, odd_error2, odd_expected2, odd_drift);
      }
      if (i + lanes <= end) {
        accumulate<kType>(d, actual, expected, i, error2, expected2, drift);
        i += lanes;
      }
      row_error2 = sum_lanes(d, hn::Add(error2, odd_error2));
      row_expected2 = sum_lanes(d, hn::Add(expected2, odd_expected2));
    }
    if (i < end) {
      auto error2 = hn::Zero(one);
      auto expected2 = hn::Zero(one);
      for (; i < end; ++i) {
        accumulate<kType>(one, actual, expected, i, error2, expected2, tail_drift);
      }
      row_error2 += hn::GetLane(error2);
      row_expected2 += hn::GetLane(expected2);
    }
    result.error2 += row_error2;
    result.expected2 += row_expected2;
    result.row_error2 = std::max(result.row_error2, row_error2);
    result.row_expected2 = std::max(result.row_expected2, row_expected2);
  }
  result.drift = sum_lanes(d, hn::Add(drift, odd_drift)) + hn::GetLane(tail_drift);
  return result;
}

DistanceKernel choose_distance_kernel(DType dtype) {
  switch (dtype) {
    case DType::kF64:
      return &measure<DType::kF64>;
    case DType::kF32:
      return &measure<DType::kF32>;
    case DType::kF16:
      return &measure<DType::kF16>;
    case DType::kBF16:
      return &measure<DType::kBF16>;
    default:
      return nullptr;
  }
}

}  // namespace
}  // namespace rankwise::tensor::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rankwise::tensor {

HWY_EXPORT(choose_distance_kernel);

DistanceKernel distance_kernel_for(DType dtype) { return HWY_DYNAMIC_DISPATCH(choose_distance_kernel)(dtype); }

}  // namespace rankwise::tensor
#endif
