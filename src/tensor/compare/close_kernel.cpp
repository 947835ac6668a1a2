#include "tensor/compare/close_kernel.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <type_traits>

// Highway includes this file again for each instruction set, and its two headers must come in this order.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/compare/close_kernel.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace rankwise::tensor::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// The processor's own prefetching stops at the end of each page. An address past the tensor's end is harmless.
HWY_INLINE void prefetch(const std::byte* data) {
  constexpr std::uintptr_t kAhead = 2048;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(data) + kAhead));
}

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
  static constexpr Bits kNanBits = std::bit_cast<Bits>(std::numeric_limits<T>::quiet_NaN());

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

  static HWY_INLINE V magnitude(V value) { return rounded(hn::Abs(value)); }

  /// Rounds a non-negative value to the dtype.
  static HWY_INLINE V rounded(V exact) {
    if constexpr (kType == DType::kBF16) {
      // A NaN here came from a bfloat16 or from the processor, so its low bits are clear and cannot carry.
      const auto half = hn::Add(hn::And(hn::ShiftRight<16>(bits(exact)), integer(1)), integer(0x7FFF));
      return hn::BitCast(D(), hn::AndNot(integer(0xFFFF), hn::Add(bits(exact), half)));
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)
    } else if constexpr (kType == DType::kF16) {
      return hn::PromoteTo(D(), hn::DemoteTo(hn::Rebind<hwy::float16_t, D>(), exact));
#endif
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
bool all_within(const std::byte* actual, const std::byte* expected, std::int64_t count, double rtol, double atol) {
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
  // An infinity or a NaN in either tensor makes the left side infinite or NaN, so no separate test is needed.
  auto close = hn::Le(hn::NegMulAdd(hn::Abs(reference), relative, hn::Abs(error)), absolute);
  for (std::int64_t i = 0; i < whole; i += lanes) {
    prefetch(actual + (i * A::kWidth));
    prefetch(expected + (i * A::kWidth));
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

/// Computes a block's ErrorStats. Without `kNonFinite` it is faster, but gives up on a block with an infinity or a NaN.
template <DType kType, bool kNonFinite>
class BlockStats : Arithmetic<kType> {
  using A = Arithmetic<kType>;
  using A::bits, A::integer, A::kInfinity, A::kNanBits, A::kWidth, A::load, A::magnitude, A::splat;
  using typename A::Bits, typename A::D, typename A::DI, typename A::T, typename A::V;
  using M = hn::Mask<D>;
  using VI = hn::Vec<DI>;

  /// For each wrong element, the bits of its difference, which order as integers with NaN largest. -1 for a close one.
  using Keys = std::array<Bits, Block::kCapacity>;

  static HWY_INLINE std::int64_t lanes() { return static_cast<std::int64_t>(hn::Lanes(D())); }
  static HWY_INLINE VI ones_where(M mask) { return bits(hn::VecFromMask(D(), mask)); }
  static HWY_INLINE M is_finite(V value) { return hn::Lt(hn::Abs(value), splat(kInfinity)); }
  static HWY_INLINE std::int64_t total_of(VI minus_ones) { return -hn::GetLane(hn::SumOfLanes(DI(), minus_ones)); }
  static HWY_INLINE std::int64_t count_of(M mask) { return static_cast<std::int64_t>(hn::CountTrue(D(), mask)); }

  // Arithmetic makes only quiet NaNs, so clamping to the smallest quiet NaN gives them all one key.
  static HWY_INLINE VI key_of(VI close, V difference) {
    return hn::Or(close, kNonFinite ? hn::Min(bits(difference), integer(kNanBits)) : bits(difference));
  }

  /// The first key that is largest once rounded. If it is below `so_far`, the search for its index is skipped.
  static HWY_INLINE MaxDifference greatest(VI largest, const Keys& keys, std::int64_t count, long double so_far) {
    const DI di;
    const VI best = bits(magnitude(hn::BitCast(D(), hn::MaxOfLanes(di, largest))));
    MaxDifference found{std::bit_cast<T>(hn::GetLane(best)), count - 1};
    for (std::int64_t i = 0; i < count && !exceeds(so_far, found.value); i += lanes()) {
      const VI key = hn::LoadU(di, &keys[i]);
      const VI rounded = bits(magnitude(hn::BitCast(D(), hn::Max(key, hn::Zero(di)))));
      if (const auto lane = hn::FindFirstTrue(di, hn::And(hn::Eq(rounded, best), hn::Gt(key, integer(-1))));
          lane >= 0) {
        return {found.value, i + lane};
      }
    }
    return found;
  }

  /// The bitwise OR of all lanes' magnitudes.
  static HWY_INLINE Bits any_bits(V values) {
    std::array<Bits, Block::kPadding> each;
    hn::StoreU(bits(hn::Abs(values)), DI(), each.data());
    return std::accumulate(each.begin(), each.begin() + lanes(), Bits{0}, std::bit_or<>());
  }

  static int digits_of(Bits any) {
    constexpr int kDigits = std::numeric_limits<T>::digits;
    return kDigits - std::countr_zero(static_cast<std::uint64_t>(any) | (std::uint64_t{1} << (kDigits - 1)));
  }

  static void measure_wrong(const Block& block, const KernelOptions& options, const Keys& absolute, ErrorStats& stats) {
    const D d;
    const DI di;
    const V rtol = splat(static_cast<T>(options.rtol * (1 - (3 * unit_roundoff(kType)))));
    const V atol = splat(static_cast<T>(options.atol));
    Keys relative;
    V needed_atol = hn::Zero(d);
    V needed_rtol = hn::Zero(d);
    VI max_absolute = integer(-1);
    VI max_relative = integer(-1);
    VI actual_zeros = hn::Zero(di);
    VI expected_zeros = hn::Zero(di);
    for (std::int64_t i = 0, count = block.count; i < count; i += lanes()) {
      const VI key = hn::LoadU(di, &absolute[i]);
      const VI close = hn::BroadcastSignBit(key);
      const V actual = load(block.actual.data(), i);
      const V expected = hn::Abs(load(block.expected.data(), i));
      const V difference = hn::BitCast(d, key);
      const VI ratio = key_of(close, hn::Abs(hn::Div(difference, expected)));
      hn::StoreU(ratio, di, &relative[i]);
      max_absolute = hn::Max(max_absolute, key);
      max_relative = hn::Max(max_relative, ratio);
      actual_zeros = hn::Add(actual_zeros, hn::AndNot(close, ones_where(hn::Eq(actual, hn::Zero(d)))));
      expected_zeros = hn::Add(expected_zeros, hn::AndNot(close, ones_where(hn::Eq(expected, hn::Zero(d)))));
      const V skip = hn::BitCast(d, kNonFinite ? ones_where(hn::Not(is_finite(difference))) : close);
      needed_atol = hn::Max(needed_atol, hn::AndNot(skip, hn::NegMulAdd(expected, rtol, difference)));
      needed_rtol = hn::Max(needed_rtol, hn::AndNot(skip, hn::Div(hn::Sub(difference, atol), expected)));
    }
    stats.absolute = greatest(max_absolute, absolute, block.count, options.max_absolute);
    stats.relative = greatest(max_relative, relative, block.count, options.max_relative);
    stats.actual_zero = total_of(actual_zeros);
    stats.expected_zero = total_of(expected_zeros);
    const bool cannot_pass = !std::isfinite(stats.absolute.value);
    stats.needed_atol = cannot_pass ? kInfinity : hn::GetLane(hn::MaxOfLanes(d, needed_atol));
    stats.needed_rtol = cannot_pass ? kInfinity : hn::GetLane(hn::MaxOfLanes(d, needed_rtol));
  }

  static void sum_wrong(const Block& block, const Keys& keys, ErrorStats& stats) {
    const D d;
    const V zero = hn::Zero(d);
    V errors = zero, error2 = zero, expected2 = zero, drift = zero;
    std::int64_t skipped = 0;
    for (std::int64_t i = 0, count = block.count; i < count; i += lanes()) {
      M summed = hn::RebindMask(d, hn::Gt(hn::LoadU(DI(), &keys[i]), integer(-1)));
      const V actual = load(block.actual.data(), i);
      const V expected = load(block.expected.data(), i);
      const V error = hn::Sub(actual, expected);
      if constexpr (kNonFinite) {
        const M actual_nan = hn::AndNot(hn::Eq(actual, actual), summed);
        const M expected_nan = hn::AndNot(hn::Eq(expected, expected), summed);
        stats.actual_nan += count_of(actual_nan);
        stats.expected_nan += count_of(expected_nan);
        stats.both_nan += count_of(hn::And(actual_nan, expected_nan));
        stats.infinite += count_of(hn::And(summed, hn::Eq(magnitude(error), splat(kInfinity))));
        skipped += count_of(hn::AndNot(is_finite(error), summed));
        summed = hn::And(summed, is_finite(error));
      }
      accumulate(hn::IfThenElseZero(summed, error), hn::IfThenElseZero(summed, expected), errors, error2, expected2,
                 drift);
    }
    stats.of_wrong = {stats.wrong - skipped, sum_of(d, errors), sum_of(d, error2), sum_of(d, expected2),
                      sum_of(d, drift)};
  }

  /// Fills in the keys, the count of wrong elements, and the statistics over all elements. Returns false if a sum
  /// overflowed or underflowed.
  static bool classify(const Block& block, const KernelOptions& options, Keys& keys, ErrorStats& stats) {
    const D d;
    const V rtol = splat(static_cast<T>(options.rtol));
    const V atol = splat(static_cast<T>(options.atol));
    const M nan_passes = hn::FirstN(d, options.equal_nan ? hn::Lanes(d) : 0);
    const V zero = hn::Zero(d);
    V errors = zero, error2 = zero, expected2 = zero, drift = zero, actual_bits = zero, expected_bits = zero;
    VI passed = hn::Zero(DI());
    std::int64_t skipped = 0;
    std::int64_t i = 0;
    const auto next = block.next;
    for (const std::int64_t count = block.count; i < count; i += lanes()) {
      __builtin_prefetch(next[0] + (i * kWidth), 0, 2);
      __builtin_prefetch(next[1] + (i * kWidth), 0, 2);
      V actual = load(block.actual.data(), i);
      V expected = load(block.expected.data(), i);
      V error = hn::Sub(actual, expected);
      const V difference = magnitude(error);
      M close = hn::Le(difference, A::rounded(hn::Add(atol, magnitude(hn::Mul(expected, rtol)))));
      if constexpr (kNonFinite) {
        const M both_nan = hn::AndNot(hn::Or(hn::Eq(actual, actual), hn::Eq(expected, expected)), nan_passes);
        close = hn::Or(hn::And(close, is_finite(difference)), hn::Or(hn::Eq(actual, expected), both_nan));
        const M finite = is_finite(error);
        skipped += count_of(hn::Not(finite));
        actual = hn::IfThenElseZero(is_finite(actual), actual);
        expected_bits = hn::Or(expected_bits, hn::IfThenElseZero(is_finite(expected), expected));
        expected = hn::IfThenElseZero(finite, expected);
        error = hn::IfThenElseZero(finite, error);
      }
      hn::StoreU(key_of(ones_where(close), difference), DI(), &keys[i]);
      passed = hn::Add(passed, ones_where(close));
      actual_bits = hn::Or(actual_bits, actual);
      expected_bits = hn::Or(expected_bits, expected);
      accumulate(error, expected, errors, error2, expected2, drift);
    }
    stats.wrong = i - total_of(passed);
    stats.all = {block.count - skipped, sum_of(d, errors), sum_of(d, error2), sum_of(d, expected2), sum_of(d, drift)};
    stats.actual_digits = digits_of(any_bits(actual_bits));
    stats.expected_digits = digits_of(any_bits(expected_bits));
    constexpr double kTiny = 1e-30;
    const bool underflowed = (stats.all.error2 < kTiny && stats.wrong > skipped) ||
                             (stats.all.expected2 < kTiny && skipped == 0 && any_bits(expected_bits) != 0);
    const bool in_range = std::isfinite(stats.all.error2 + stats.all.expected2);
    return std::is_same_v<T, double> ? in_range || kNonFinite : in_range && !underflowed;
  }

 public:
  static std::optional<ErrorStats> of(const Block& block, const KernelOptions& options, std::uint8_t* flags) {
    Keys keys;
    ErrorStats stats;
    if (!classify(block, options, keys, stats)) {
      return std::nullopt;
    }
    const std::int64_t count = block.count;
    const bool is_mixed = stats.wrong > 0 && stats.wrong < count;
    std::memset(flags, stats.wrong > 0 ? 1 : 0, count);
    for (std::int64_t i = 0; is_mixed && i < count; ++i) {
      flags[i] = keys[i] >= 0 ? 1 : 0;
    }
    if (stats.wrong == 0) {
      return stats;
    }
    measure_wrong(block, options, keys, stats);
    if (kNonFinite || is_mixed) {
      sum_wrong(block, keys, stats);
    } else {
      stats.of_wrong = stats.all;
    }
    return kNonFinite || std::isfinite(stats.absolute.value) ? std::optional(stats) : std::nullopt;
  }
};

template <DType kType>
std::optional<ErrorStats> block_stats(const Block& block, const KernelOptions& options, std::uint8_t* flags) {
  // With a larger rtol or atol, the tolerance of a finite value could be infinite.
  const bool is_bounded = options.rtol <= kMaxFastRtol && options.atol <= kMaxFastAtol;
  const std::optional<ErrorStats> finite =
      is_bounded ? BlockStats<kType, false>::of(block, options, flags) : std::nullopt;
  return finite ? finite : BlockStats<kType, true>::of(block, options, flags);
}

// The rotation moves each word's top bit down, so that an even number of flipped signs cannot cancel.
std::uint64_t checksum(const std::byte* data, size_t bytes) {
  const hn::CappedTag<std::uint64_t, 8> d;
  const size_t step = hn::Lanes(d) * sizeof(std::uint64_t);
  auto even = hn::Zero(d);
  auto odd = hn::Zero(d);
  const auto take = [&](const std::byte* pair) HWY_ATTR {
    even = hn::Add(hn::RotateRight<7>(even), hn::LoadU(d, reinterpret_cast<const std::uint64_t*>(pair)));
    odd = hn::Add(hn::RotateRight<7>(odd), hn::LoadU(d, reinterpret_cast<const std::uint64_t*>(pair + step)));
  };
  size_t i = 0;
  for (; i + (2 * step) <= bytes; i += 2 * step) {
    prefetch(data + i);
    take(data + i);
  }
  if (i < bytes) {
    std::array<std::byte, 128> tail{};
    std::memcpy(tail.data(), data + i, bytes - i);
    take(tail.data());
  }
  std::array<std::uint64_t, 16> words;
  hn::StoreU(even, d, words.data());
  hn::StoreU(odd, d, &words[hn::Lanes(d)]);
  std::uint64_t sum = 0;
  for (size_t word = 0; word < 2 * hn::Lanes(d); ++word) {
    sum += (words[word] ^ (words[word] >> 32U)) * (0x9E3779B97F4A7C15U + (2 * word));
  }
  return sum;
}

template <DType kType>
CloseKernels kernels_of() {
  return {&all_within<kType>, &block_stats<kType>, &checksum};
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
}  // namespace rankwise::tensor::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rankwise::tensor {

HWY_EXPORT(choose_close_kernels);

CloseKernels close_kernels_for(DType dtype) { return HWY_DYNAMIC_DISPATCH(choose_close_kernels)(dtype); }

}  // namespace rankwise::tensor
#endif
