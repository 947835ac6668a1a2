#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "tensor/diagnose/diagnosis.hpp"
#include "tensor/strided.hpp"

// Builds tensors for tests, and returns assert_close's message for them.
namespace rankwise::tensor {

/// Row-major. A complex element takes two.
using Values = std::vector<double>;

template <typename T>
const std::byte* bytes_of(const std::vector<T>& values) {
  return reinterpret_cast<const std::byte*>(values.data());
}

inline Values normal(std::int64_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<double> distribution;
  Values values(count);
  for (double& value : values) {
    value = distribution(random);
  }
  return values;
}

/// `values` with `change(value, index)` in place of each.
template <typename Change>
Values changed(Values values, const Change& change) {
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] = change(values[i], i);
  }
  return values;
}

inline Values with_noise(const Values& values, double size, unsigned seed = 1234) {
  const Values noise = normal(std::ssize(values), seed);
  return changed(values, [&](double value, std::int64_t i) { return value + (size * noise[i]); });
}

inline std::uint16_t float16_bits(double value) {
  const double size = std::abs(round_to(DType::kF16, value));
  const int exponent = size < 0x1p-14 ? -14 : std::ilogb(size);
  const int bits = ((exponent + 14) << 10) + static_cast<int>(std::ldexp(size, 10 - exponent));
  return static_cast<std::uint16_t>(bits | (value < 0 ? 0x8000 : 0));
}

/// For the usual floating and complex dtypes, int64 and bool. Float16 values must be finite.
inline std::vector<std::byte> encode(DType dtype, const Values& values) {
  const size_t width = size_of(part_of(dtype));
  std::vector<std::byte> bytes(values.size() * width);
  for (size_t i = 0; i < values.size(); ++i) {
    const auto put = [&](auto element) { std::memcpy(&bytes[i * width], &element, sizeof(element)); };
    switch (part_of(dtype)) {
      case DType::kF64:
        put(values[i]);
        break;
      case DType::kF32:
        put(static_cast<float>(values[i]));
        break;
      case DType::kF16:
        put(float16_bits(values[i]));
        break;
      case DType::kBF16:
        put(static_cast<std::uint16_t>(
            std::bit_cast<std::uint32_t>(static_cast<float>(round_to(DType::kBF16, values[i]))) >> 16U));
        break;
      case DType::kI64:
        put(static_cast<std::int64_t>(values[i]));
        break;
      default:
        put(static_cast<std::uint8_t>(values[i]));
    }
  }
  return bytes;
}

/// A float32 tensor that counts its reads. It shows `before` to the first `change_at` of them, and then `after`.
class ChangingSource final : public TensorSource {
 public:
  ChangingSource(const Shape& shape, const auto& before, const auto& after, int change_at)
      : TensorSource(DType::kF32, shape, Access::kCallerOnly),
        before_(before.begin(), before.end()),
        after_(after.begin(), after.end()),
        change_at_(change_at) {}

  const std::byte* read(const Box& box, std::byte* buffer) const override {
    return StridedSource({dtype(), shape(), bytes_of(reads++ < change_at_ ? before_ : after_)}).read(box, buffer);
  }

  mutable int reads = 0;

 private:
  std::vector<float> before_;
  std::vector<float> after_;
  int change_at_;
};

inline std::string explain_bytes(DType dtype, const Shape& shape, const void* actual, const void* expected,
                                 const Tolerance& tolerance) {
  const StridedSource left({dtype, shape, static_cast<const std::byte*>(actual)});
  const StridedSource right({dtype, shape, static_cast<const std::byte*>(expected)});
  return describe_mismatch(diagnose(left, right, tolerance), dtype, shape, tolerance);
}

/// The whole message, under the dtype's default tolerance unless one is given.
inline std::string explain(DType dtype, const Shape& shape, const Values& actual, const Values& expected,
                           const std::optional<Tolerance>& tolerance = std::nullopt) {
  return explain_bytes(dtype, shape, encode(dtype, actual).data(), encode(dtype, expected).data(),
                       tolerance.value_or(default_tolerance(dtype)));
}

/// The text of the message's line `label`, or "".
inline std::string line_of(const std::string& message, const std::string& label) {
  const size_t start = message.find("\n  " + label + " ");
  return start == std::string::npos ? "" : message.substr(start + 13, message.find('\n', start + 1) - start - 13);
}

}  // namespace rankwise::tensor
