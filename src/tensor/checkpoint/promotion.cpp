#include "tensor/checkpoint/promotion.hpp"

#include <cstring>
#include <limits>

namespace rankwise::tensor {
namespace {

bool is_exact(DType dtype) { return unit_roundoff(dtype) == 0; }

// Runs backwards, because `to` may be the buffer that holds the narrow elements.
template <typename To, typename Load>
void widen(std::int64_t count, std::byte* to, const Load& element) {
  for (std::int64_t i = count; i-- > 0;) {
    const auto value = static_cast<To>(element(i));
    std::memcpy(to + (i * sizeof(To)), &value, sizeof(To));
  }
}

}  // namespace

DType promote(DType a, DType b) {
  if (a == b) {
    return a;
  }
  if (is_exact(a) && is_exact(b)) {
    return DType::kI64;
  }
  const auto needs_double = [](DType dtype) { return is_exact(dtype) || part_of(dtype) == DType::kF64; };
  const bool wide = needs_double(a) || needs_double(b);
  if (is_complex(a) || is_complex(b)) {
    return wide ? DType::kC128 : DType::kC64;
  }
  return wide ? DType::kF64 : DType::kF32;
}

DType coarser(DType a, DType b) { return unit_roundoff(a) >= unit_roundoff(b) ? a : b; }

const std::byte* PromotedSource::read(const Box& box, std::byte* buffer) const {
  const std::byte* from = source_.read(box, buffer);
  const DType stored = source_.dtype();
  const std::int64_t count = numel_of(box.extent);
  if (stored == dtype()) {
    return from;
  }
  const auto real = [=](std::int64_t i) { return load(stored, from, i); };
  const auto exact = [=](std::int64_t i) { return load_exact(stored, from, i); };
  if (dtype() == DType::kF32 && stored == DType::kBF16) {
    widen<std::uint32_t>(count, buffer, [=](std::int64_t i) {
      std::uint16_t bits = 0;
      std::memcpy(&bits, from + (i * sizeof(bits)), sizeof(bits));
      return std::uint32_t{bits} << 16U;
    });
  } else if (dtype() == DType::kF32) {
    widen<float>(count, buffer, real);
  } else if (dtype() == DType::kF64) {
    widen<double>(count, buffer, real);
  } else if (dtype() == DType::kC64) {
    widen<std::complex<float>>(count, buffer, exact);
  } else if (dtype() == DType::kC128) {
    widen<std::complex<double>>(count, buffer, exact);
  } else {
    widen<std::int64_t>(count, buffer, [&](std::int64_t i) {
      const long double value = exact(i).real();
      if (value > std::numeric_limits<std::int64_t>::max()) {
        throw Unrepresentable("a uint64 from 2^63 on, which the other integer dtype cannot hold");
      }
      return value;
    });
  }
  return buffer;
}

}  // namespace rankwise::tensor
