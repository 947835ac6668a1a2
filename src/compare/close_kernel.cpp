#include "compare/close_kernel.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <type_traits>

// Highway includes this file again for each instruction set, and its two headers must come in this order.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compare/close_kernel.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace rankwise::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

/// The arithmetic of one dtype, as PyTorch does it: in float32 or float64, rounded to the dtype after each operation.
template <DType kType>
struct Arithmetic {
  using T = std::conditional_t<kType == DType::kF64, double, float>;
  using Bits = hwy::MakeSigned<T>;
  using D = hn::CappedTag<T, Block::kPadding>;
  using DI = hn::RebindToSigned<D>;
  using V = hn::Vec<D>;
  static constexpr std::int64_t kWidth = kType == DType::kF16 || kType == DType::kBF16 ? 2 : std::int64_t{sizeof(T)};
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();
  static constexpr Bits kInfinityBits = std::bit_cast<Bits>(kInfinity);

  static HWY_INLINE V splat(T value) { return hn::Set(D(), value); }
  static HWY_INLINE auto integer(Bits value) { return hn::Set(DI(), value); }
  static HWY_INLINE auto bits(V value) { return hn::BitCast(DI(), value); }

  static HWY_INLINE V load(const std::byte* data, std::int64_t index) {
    const D d;
    data += index * kWidth;
    if constexpr (kWidth > 2) {
      return hn::LoadU(d, reinterpret_cast<const T*>(data));
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)
    } else if constexpr (kType == DType::kF16) {
      return hn::PromoteTo(d,
                           hn::LoadU(hn::Rebind<hwy::float16_t, D>(), reinterpret_cast<const hwy::float16_t*>(data)));
#endif
    } else {
      const auto halves = hn::LoadU(hn::Rebind<std::uint16_t, D>(), reinterpret_cast<const std::uint16_t*>(data));
      const auto high = hn::ShiftLeft<16>(hn::PromoteTo(DI(), halves));
      if constexpr (kType == DType::kBF16) {
        return hn::BitCast(d, high);
      } else {
        // Highway's emulated conversion loses infinities and NaNs.
        const V shifted = hn::BitCast(d, hn::ShiftRight<3>(hn::And(high, integer(0x7FFF0000))));
        const V finite = hn::Mul(shifted, splat(0x1p112F));
        const V magnitude = hn::Or(finite, hn::IfThenElseZero(hn::Gt(finite, splat(65504.0F)), splat(kInfinity)));
        return hn::CopySign(magnitude, hn::BitCast(d, high));
      }
    }
  }

  /// |value|, rounded to the dtype.
  static HWY_INLINE V magnitude(V value) {
    const V exact = hn::Abs(value);
    if constexpr (kType == DType::kBF16) {
      // A NaN here came from a bfloat16 or from the processor, so its low bits are clear and cannot carry.
      const auto half = hn::Add(hn::And(hn::ShiftRight<16>(bits(exact)), integer(1)), integer(0x7FFF));
      return hn::BitCast(D(), hn::AndNot(integer(0xFFFF), hn::Add(bits(exact), half)));
    } else if constexpr (kType == DType::kF16) {
      // Adding a number whose last bit is worth one step of float16 makes the processor do the rounding.
      const auto power = hn::Min(hn::And(bits(exact), integer(kInfinityBits)), bits(splat(0x1p16F)));
      const V large = hn::BitCast(D(), hn::Max(hn::Add(power, integer(13 << 23)), bits(splat(0.5F))));
      return hn::IfThenElse(hn::Ge(exact, splat(65520.0F)), splat(kInfinity), hn::Sub(hn::Add(exact, large), large));
    } else {
      return exact;
    }
  }
};

template <DType kType>
bool screen(const std::byte* actual, const std::byte* expected, std::int64_t count, double rtol, double atol) {
  using A = Arithmetic<kType>;
  const typename A::D d;
  const auto lanes = static_cast<std::int64_t>(hn::Lanes(d));
  const auto relative = A::splat(static_cast<typename A::T>(rtol));
  const auto absolute = A::splat(static_cast<typename A::T>(atol));
  alignas(64) std::array<std::byte, 2 * Block::kPadding * A::kWidth> tail{};
  const std::int64_t whole = count / lanes * lanes;
  std::memcpy(tail.data(), actual + (whole * A::kWidth), (count - whole) * A::kWidth);
  std::memcpy(&tail[Block::kPadding * A::kWidth], expected + (whole * A::kWidth), (count - whole) * A::kWidth);

  auto reference = A::load(tail.data(), Block::kPadding);
  auto error = hn::Sub(A::load(tail.data(), 0), reference);
  // An infinity or a NaN on either side leaves one on the left, so no test of its own is needed.
  auto close = hn::Le(hn::NegMulAdd(hn::Abs(reference), relative, hn::Abs(error)), absolute);
  for (std::int64_t i = 0; i < whole; i += lanes) {
    reference = A::load(expected, i);
    error = hn::Sub(A::load(actual, i), reference);
    close = hn::And(close, hn::Le(hn::NegMulAdd(hn::Abs(reference), relative, hn::Abs(error)), absolute));
  }
  return hn::AllTrue(d, close);
}

template <typename D>
HWY_INLINE double sum_of(D d, hn::Vec<D> values) {
  return hn::GetLane(hn::SumOfLanes(d, values));
}

template <typename V>
HWY_INLINE void accumulate(V error, V reference, V& errors, V& error2, V& expected2, V& drift) {
  errors = hn::Add(errors, error);
  error2 = hn::MulAdd(error, error, error2);
  expected2 = hn::MulAdd(reference, reference, expected2);
  drift = hn::MulAdd(error, reference, drift);
}

template <DType kType>
class Tallies : Arithmetic<kType> {
  using A = Arithmetic<kType>;
  using A::bits, A::integer, A::kInfinity, A::kInfinityBits, A::load, A::magnitude, A::splat;
  using typename A::Bits, typename A::D, typename A::DI, typename A::T, typename A::V;

  /// For a wrong element, the bits of its difference, which order as integers with NaN on top. Otherwise negative.
  using Keys = std::array<Bits, Block::kCapacity>;

  static HWY_INLINE auto key_of(hn::Mask<D> wrong, V difference) {
    return hn::IfThenElse(hn::RebindMask(DI(), wrong), hn::Min(bits(difference), integer(kInfinityBits + 1)),
                          integer(-1));
  }

  static HWY_INLINE Greatest greatest(hn::Vec<DI> largest, const Keys& keys) {
    const DI di;
    const auto best = hn::MaxOfLanes(di, largest);
    for (size_t i = 0;; i += hn::Lanes(di)) {
      if (const auto lane = hn::FindFirstTrue(di, hn::Eq(hn::LoadU(di, &keys[i]), best)); lane >= 0) {
        const Bits key = hn::GetLane(best);
        return {key > kInfinityBits ? std::numeric_limits<T>::quiet_NaN() : std::bit_cast<T>(key),
                static_cast<std::int64_t>(i) + lane};
      }
    }
  }

  /// The union of the magnitudes' bits.
  static HWY_INLINE Bits any_bits(V values) {
    std::array<Bits, Block::kPadding> lanes;
    hn::StoreU(bits(hn::Abs(values)), DI(), lanes.data());
    return std::accumulate(lanes.begin(), lanes.begin() + hn::Lanes(D()), Bits{0}, std::bit_or<>());
  }

  static int digits_of(Bits any) {
    constexpr int kDigits = std::numeric_limits<T>::digits;
    return kDigits - std::countr_zero(static_cast<std::uint64_t>(any) | (std::uint64_t{1} << (kDigits - 1)));
  }

  static HWY_INLINE std::int64_t count_of(hn::Mask<D> mask) { return std::int64_t(hn::CountTrue(D(), mask)); }

  static HWY_INLINE void count_non_finite(hn::Mask<D> wild, V actual, V expected, Tally& tally) {
    const auto actual_nan = hn::AndNot(hn::Eq(actual, actual), wild);
    const auto expected_nan = hn::AndNot(hn::Eq(expected, expected), wild);
    tally.actual_nan += count_of(actual_nan);
    tally.expected_nan += count_of(expected_nan);
    tally.both_nan += count_of(hn::And(actual_nan, expected_nan));
    tally.infinite += count_of(hn::AndNot(hn::Or(actual_nan, expected_nan), wild));
  }

  static void describe_wrong(const Block& block, V rtol, V atol, const Keys& absolute, Tally& result) {
    const D d;
    const DI di;
    Tally tally = result;
    Keys relative;
    const V zero = hn::Zero(d);
    V errors = zero, error2 = zero, expected2 = zero, drift = zero, needed_atol = zero, needed_rtol = zero;
    auto most_absolute = integer(-1);
    auto most_relative = integer(-1);
    for (std::int64_t i = 0; i < block.count; i += std::int64_t(hn::Lanes(d))) {
      const auto key = hn::LoadU(di, &absolute[i]);
      const auto wrong = hn::RebindMask(d, hn::Gt(key, integer(-1)));
      if (hn::AllFalse(d, wrong)) {
        hn::StoreU(key, di, &relative[i]);
        continue;
      }
      const V actual = load(block.actual.data(), i);
      const V expected = load(block.expected.data(), i);
      const V difference = magnitude(hn::Sub(actual, expected));
      const auto ratio = key_of(wrong, magnitude(hn::Div(difference, expected)));
      hn::StoreU(ratio, di, &relative[i]);
      most_absolute = hn::Max(most_absolute, key);
      most_relative = hn::Max(most_relative, ratio);
      tally.actual_zero += count_of(hn::And(wrong, hn::Eq(actual, zero)));
      tally.expected_zero += count_of(hn::And(wrong, hn::Eq(expected, zero)));

      const auto tame = hn::And(wrong, hn::Lt(difference, splat(kInfinity)));
      if (const auto wild = hn::AndNot(tame, wrong); !hn::AllFalse(d, wild)) {
        count_non_finite(wild, actual, expected, tally);
        needed_atol = needed_rtol = splat(kInfinity);
      }
      needed_atol =
          hn::Max(needed_atol, hn::IfThenElseZero(tame, hn::Sub(difference, magnitude(hn::Mul(expected, rtol)))));
      needed_rtol =
          hn::Max(needed_rtol, hn::IfThenElseZero(tame, hn::Div(hn::Sub(difference, atol), hn::Abs(expected))));
      const V error = hn::Sub(actual, expected);
      const auto summed = hn::And(wrong, hn::Lt(hn::Abs(error), splat(kInfinity)));
      tally.of_wrong.count += count_of(summed);
      accumulate(hn::IfThenElseZero(summed, error), hn::IfThenElseZero(summed, expected), errors, error2, expected2,
                 drift);
    }
    tally.absolute = greatest(most_absolute, absolute);
    tally.relative = greatest(most_relative, relative);
    tally.of_wrong = {tally.of_wrong.count, sum_of(d, errors), sum_of(d, error2), sum_of(d, expected2),
                      sum_of(d, drift)};
    tally.needed_atol = hn::GetLane(hn::MaxOfLanes(d, needed_atol));
    tally.needed_rtol = hn::GetLane(hn::MaxOfLanes(d, needed_rtol));
    result = tally;
  }

 public:
  static std::optional<Tally> of(const Block& block, double rtol, double atol, bool equal_nan, std::uint8_t* flags) {
    const D d;
    const V relative = splat(static_cast<T>(rtol));
    const V absolute = splat(static_cast<T>(atol));
    const auto nan_passes = hn::FirstN(d, equal_nan ? hn::Lanes(d) : 0);
    const V zero = hn::Zero(d);
    V errors = zero, error2 = zero, expected2 = zero, drift = zero, actual_bits = zero, expected_bits = zero;
    Keys keys;
    std::int64_t wrong_count = 0;
    std::int64_t skipped = 0;
    for (std::int64_t i = 0; i < block.count; i += std::int64_t(hn::Lanes(d))) {
      V actual = load(block.actual.data(), i);
      V expected = load(block.expected.data(), i);
      V error = hn::Sub(actual, expected);
      const V difference = magnitude(error);
      const V allowed = magnitude(hn::Add(absolute, magnitude(hn::Mul(expected, relative))));
      auto close =
          hn::Or(hn::Eq(actual, expected), hn::And(hn::Le(difference, allowed), hn::Lt(difference, splat(kInfinity))));
      if (const auto finite = hn::Lt(hn::Abs(error), splat(kInfinity)); !hn::AllTrue(d, finite)) {
        close = hn::Or(close, hn::AndNot(hn::Or(hn::Eq(actual, actual), hn::Eq(expected, expected)), nan_passes));
        skipped += count_of(hn::Not(finite));
        actual_bits = hn::Or(actual_bits, hn::IfThenElseZero(hn::Lt(hn::Abs(actual), splat(kInfinity)), actual));
        expected_bits =
            hn::Or(expected_bits, hn::IfThenElseZero(hn::Lt(hn::Abs(expected), splat(kInfinity)), expected));
        actual = hn::IfThenElseZero(finite, actual);
        expected = hn::IfThenElseZero(finite, expected);
        error = hn::IfThenElseZero(finite, error);
      }
      hn::StoreU(key_of(hn::Not(close), difference), DI(), &keys[i]);
      wrong_count += count_of(hn::Not(close));
      actual_bits = hn::Or(actual_bits, actual);
      expected_bits = hn::Or(expected_bits, expected);
      accumulate(error, expected, errors, error2, expected2, drift);
    }
    Tally tally{
        .wrong = wrong_count,
        .all = {block.count - skipped, sum_of(d, errors), sum_of(d, error2), sum_of(d, expected2), sum_of(d, drift)},
        .actual_digits = digits_of(any_bits(actual_bits)),
        .expected_digits = digits_of(any_bits(expected_bits))};
    if constexpr (std::is_same_v<T, float>) {
      constexpr double kTiny = 1e-30;
      const bool vanished = (tally.all.error2 < kTiny && wrong_count > skipped) ||
                            (tally.all.expected2 < kTiny && skipped == 0 && any_bits(expected_bits) != 0);
      if (vanished || !std::isfinite(tally.all.error2 + tally.all.expected2)) {
        return std::nullopt;
      }
    }
    for (std::int64_t i = 0, count = block.count; i < count; ++i) {
      flags[i] = keys[i] >= 0 ? 1 : 0;
    }
    if (wrong_count > 0) {
      describe_wrong(block, relative, absolute, keys, tally);
    }
    return tally;
  }
};

// The rotation carries the top bit of a word down, so that an even number of changed signs cannot cancel.
std::uint64_t checksum(const std::byte* data, size_t bytes) {
  const hn::CappedTag<std::uint64_t, 8> d;
  const size_t step = hn::Lanes(d) * sizeof(std::uint64_t);
  auto even = hn::Zero(d);
  auto odd = hn::Zero(d);
  size_t i = 0;
  for (; i + (2 * step) <= bytes; i += 2 * step) {
    even = hn::Add(hn::RotateRight<7>(even), hn::LoadU(d, reinterpret_cast<const std::uint64_t*>(data + i)));
    odd = hn::Add(hn::RotateRight<7>(odd), hn::LoadU(d, reinterpret_cast<const std::uint64_t*>(data + i + step)));
  }
  std::array<std::uint64_t, 32> words{};
  hn::StoreU(even, d, words.data());
  hn::StoreU(odd, d, &words[8]);
  std::memcpy(&words[16], data + i, bytes - i);
  std::uint64_t sum = 0;
  for (size_t word = 0; word < (i < bytes ? 32U : 16U); ++word) {
    sum = std::rotl(sum * 0x9E3779B97F4A7C15U, 29) + words[word];
  }
  return sum;
}

template <DType kType>
CloseKernels kernels_of() {
  return {&screen<kType>, &Tallies<kType>::of, &checksum};
}

CloseKernels choose_close_kernels(DType dtype) {
  switch (dtype) {
    case DType::kF64:
      return kernels_of<DType::kF64>();
    case DType::kF32:
      return kernels_of<DType::kF32>();
    case DType::kF16:
      return kernels_of<DType::kF16>();
    case DType::kBF16:
      return kernels_of<DType::kBF16>();
    default:
      return {.checksum = &checksum};
  }
}

}  // namespace
}  // namespace rankwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rankwise {

HWY_EXPORT(choose_close_kernels);

CloseKernels close_kernels_for(DType dtype) { return HWY_DYNAMIC_DISPATCH(choose_close_kernels)(dtype); }

}  // namespace rankwise
#endif
