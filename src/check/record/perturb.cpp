#include "check/record/perturb.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>

namespace rankwise::check {
namespace {

int fraction_bits(tensor::DType dtype) { return -std::ilogb(tensor::unit_roundoff(dtype)) - 1; }

// Adding to the bits of a magnitude steps through neighbouring values, whatever the format.
template <typename Bits>
void move_bits(std::byte* bytes, std::int64_t count, int fraction, int shift, std::uint64_t seed, int units) {
  constexpr Bits kMagnitude = std::numeric_limits<Bits>::max() >> 1U;
  const auto largest = static_cast<Bits>(((kMagnitude >> fraction) << fraction) - 1);
  const auto step = static_cast<Bits>(static_cast<Bits>(std::abs(units)) << shift);
  const auto offset = static_cast<std::uint32_t>(seed);
  const auto mask = static_cast<std::uint32_t>(seed >> 32U);
  const std::uint32_t reversed = units < 0 ? 1 : 0;
  auto* data = reinterpret_cast<Bits*>(bytes);
  for (std::int64_t i = 0; i < count; ++i) {
    std::uint32_t random = (static_cast<std::uint32_t>(i) + offset) * 0x9e3779b1U;
    random = (random ^ (random >> 15U) ^ mask) * 0x85ebca77U;
    random = (random ^ (random >> 13U)) * 0xc2b2ae3dU;
    const Bits magnitude = data[i] & kMagnitude;
    const Bits up = std::min(static_cast<Bits>(magnitude + step), largest);
    const auto down = static_cast<Bits>(magnitude - std::min(step, magnitude));
    const Bits moved = ((random >> 31U) ^ reversed) != 0 ? up : down;
    const bool stays = static_cast<Bits>(magnitude - 1) >= largest;
    data[i] = static_cast<Bits>((data[i] ^ magnitude) | (stays ? magnitude : moved));
  }
}

}  // namespace

void perturb(std::byte* data, std::int64_t count, tensor::DType dtype, tensor::DType precision, std::uint64_t seed,
             int units) {
  if (!tensor::is_floating(dtype)) {
    return;
  }
  const int fraction = fraction_bits(dtype);
  const int shift = tensor::is_floating(precision) ? std::max(0, fraction - fraction_bits(precision)) : 0;
  if (dtype == tensor::DType::kF64) {
    move_bits<std::uint64_t>(data, count, fraction, shift, seed, units);
  } else if (dtype == tensor::DType::kF32) {
    move_bits<std::uint32_t>(data, count, fraction, shift, seed, units);
  } else {
    move_bits<std::uint16_t>(data, count, fraction, shift, seed, units);
  }
}

}  // namespace rankwise::check
