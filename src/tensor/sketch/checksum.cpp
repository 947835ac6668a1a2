#include "tensor/sketch/checksum.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

// Highway includes this file again for each instruction set, and its two headers must come in this order.
// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tensor/sketch/checksum.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace rankwise::tensor::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr size_t kBlockWords = 64;
constexpr size_t kBlockBytes = kBlockWords * sizeof(std::uint32_t);
constexpr size_t kPrefetchedBlocks = 8;

/// Fletcher's two sums for each word of a block, and the carries that a full exponent gives.
struct Sums {
  std::array<std::uint32_t, kBlockWords> first{};
  std::array<std::uint32_t, kBlockWords> second{};
  std::uint32_t carries = 0;
};

// Adding the lowest of the `exponents` bits to them carries into the sign only if all are set.
void add_blocks(const std::byte* data, size_t blocks, std::uint32_t exponents, Sums& sums) {
  const hn::CappedTag<std::uint32_t, kBlockWords> d;
  const auto mask = hn::Set(d, exponents);
  const auto lowest = hn::Set(d, exponents & ~(exponents << 1U));
  auto carries = hn::Zero(d);
  for (size_t block = 0; block < blocks; ++block, data += kBlockBytes) {
    for (size_t at = 0; at < kBlockWords; at += hn::Lanes(d)) {
      __builtin_prefetch(data + (kPrefetchedBlocks * kBlockBytes) + (at * sizeof(std::uint32_t)));
      const auto words = hn::LoadU(d, reinterpret_cast<const std::uint32_t*>(data) + at);
      carries = hn::Or(carries, hn::Add(hn::And(words, mask), lowest));
      const auto first = hn::Add(hn::LoadU(d, &sums.first[at]), hn::Xor(words, hn::ShiftRight<16>(words)));
      hn::StoreU(first, d, &sums.first[at]);
      hn::StoreU(hn::Add(hn::LoadU(d, &sums.second[at]), first), d, &sums.second[at]);
    }
  }
  std::array<std::uint32_t, kBlockWords> lanes{};
  hn::StoreU(carries, d, lanes.data());
  std::ranges::for_each(lanes, [&](std::uint32_t lane) { sums.carries |= lane; });
}

Finiteness worst_of(const TensorView& tensor) {
  Finiteness worst = Finiteness::kFinite;
  for (std::int64_t i = 0, count = tensor.numel(); i < count && worst != Finiteness::kNaN; ++i) {
    const double value = tensor.at(i);
    worst = std::isfinite(value) ? worst : (std::isnan(value) ? Finiteness::kNaN : Finiteness::kInfinite);
  }
  return worst;
}

Checksum checksum_with_vectors(const TensorView& tensor) {
  // The low word of a float64 may look like a full exponent, and then only costs a second look.
  const std::uint32_t exponents = tensor.dtype == DType::kF32    ? 0x7F800000U
                                  : tensor.dtype == DType::kBF16 ? 0x7F807F80U
                                  : tensor.dtype == DType::kF16  ? 0x7C007C00U
                                  : tensor.dtype == DType::kF64  ? 0x7FF00000U
                                                                 : 0;
  Sums sums;
  const size_t blocks = tensor.bytes() / kBlockBytes;
  add_blocks(tensor.data, blocks, exponents, sums);
  std::array<std::byte, kBlockBytes> rest{};
  std::copy_n(tensor.data + (blocks * kBlockBytes), tensor.bytes() % kBlockBytes, rest.data());
  add_blocks(rest.data(), 1, exponents, sums);
  Checksum checksum{.digest = tensor.bytes()};
  for (size_t i = 0; i < kBlockWords; ++i) {
    checksum.digest =
        (checksum.digest ^ ((std::uint64_t{sums.second[i]} << 32U) | sums.first[i])) * 0x9E3779B97F4A7C15U;
    checksum.digest ^= checksum.digest >> 29U;
  }
  checksum.worst = (sums.carries & (exponents << 1U) & ~exponents) == 0 ? Finiteness::kFinite : worst_of(tensor);
  return checksum;
}

}  // namespace
}  // namespace rankwise::tensor::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rankwise::tensor {

HWY_EXPORT(checksum_with_vectors);

Checksum checksum_of(const TensorView& tensor) { return HWY_DYNAMIC_DISPATCH(checksum_with_vectors)(tensor); }

}  // namespace rankwise::tensor
#endif
