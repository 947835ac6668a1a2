#include "failure/links/trials/trial_values.hpp"

#include <bit>
#include <cmath>
#include <cstring>

namespace rankwise::failure {
namespace {

static_assert(std::endian::native == std::endian::little, "elements are the low bytes of 64-bit words");

// Only this many ranks give an element a value other than the reduction's identity, so that results stay exact at any
// world size.
constexpr int kContributors = 4;
// Each contributor's share of an average may be rounded, and so may each sum of them.
constexpr std::uint64_t kAverageUlps = 2 * kContributors;

std::uint64_t mix(std::uint64_t word) {
  word = (word ^ (word >> 32)) * 0x9E3779B97F4A7C15;
  word = (word ^ (word >> 29)) * 0xBF58476D1CE4E5B9;
  return word ^ (word >> 32);
}

}  // namespace

TrialValues::TrialValues(const TrialCase& which, int world, std::uint64_t seed)
    : reduction_(which.reduction),
      part_(tensor::part_of(which.dtype)),
      parts_(tensor::is_complex(which.dtype) ? 2 : 1),
      part_size_(tensor::size_of(part_)),
      mantissa_bits_(tensor::is_floating(part_) ? -std::ilogb(tensor::unit_roundoff(part_)) - 1 : 0),
      world_(world),
      seed_(mix(seed + 1)) {}

std::uint64_t TrialValues::random(int sender, int block, std::int64_t index) const {
  return mix(seed_ + (static_cast<std::uint64_t>(sender) << 48) + (static_cast<std::uint64_t>(block) << 32) + index);
}

std::int64_t TrialValues::operand(int sender, int block, std::int64_t index) const {
  const std::uint64_t bits = random(sender, block, index);
  const std::int64_t turn = (index + block + sender) % world_;
  if (part_ == tensor::DType::kBool) {
    // Backends disagree on the byte that true + true leaves.
    const bool contributes = turn < (reduction_ == Reduction::kSum ? 1 : kContributors);
    const bool identity =
        reduction_ == Reduction::kProduct || reduction_ == Reduction::kMin || reduction_ == Reduction::kAnd;
    return contributes ? static_cast<std::int64_t>(bits & 1) : static_cast<std::int64_t>(identity);
  }
  const bool is_negative = (bits >> 63) != 0 && part_ != tensor::DType::kU8 && reduction_ != Reduction::kAvg;
  const std::int64_t sign = is_negative ? -1 : 1;
  if (reduction_ == Reduction::kProduct) {
    return turn < kContributors ? sign * static_cast<std::int64_t>(1 + (bits & 1)) : 1;
  }
  // Operands are as wide as stays exact, so that reducing in a narrower type shows. Results pass through a double.
  const int exact_bits = mantissa_bits_ > 0 ? mantissa_bits_ + 1 : std::min(static_cast<int>(8 * part_size_) - 1, 53);
  const std::int64_t number = sign * static_cast<std::int64_t>(bits & ((std::uint64_t{1} << (exact_bits - 2)) - 1));
  if (turn < kContributors || reduction_ == Reduction::kMin || reduction_ == Reduction::kMax) {
    return number;
  }
  return reduction_ == Reduction::kAnd ? -1 : 0;
}

void TrialValues::write_number(double number, std::byte* part) const {
  std::uint64_t bits = 0;
  if (mantissa_bits_ == 0) {
    bits = static_cast<std::uint64_t>(static_cast<std::int64_t>(number));
  } else if (number != 0) {
    const auto wide = std::bit_cast<std::uint64_t>(number);
    const int width = static_cast<int>(8 * part_size_);
    const std::uint64_t bias = (std::uint64_t{1} << (width - mantissa_bits_ - 2)) - 1;
    const std::uint64_t exponent = ((wide >> 52) & 0x7FF) - 1023 + bias;
    bits = (wide >> 63 << (width - 1)) | (exponent << mantissa_bits_) | (wide << 12 >> (64 - mantissa_bits_));
  }
  std::memcpy(part, &bits, part_size_);
}

void TrialValues::write_sent(int sender, int block, std::int64_t index, std::byte* element) const {
  for (int part = 0; part < parts_; ++part, element += part_size_) {
    if (reduction_ != Reduction::kNone) {
      write_number(static_cast<double>(operand(sender, block, index * parts_ + part)), element);
      continue;
    }
    std::uint64_t bits = random(sender, block, index * parts_ + part);
    if (part_ == tensor::DType::kBool) {
      bits &= 1;
    } else if (mantissa_bits_ > 0) {
      // Making the exponent's top two bits differ rules out NaN, infinities and subnormal numbers.
      const std::uint64_t second = std::uint64_t{1} << (8 * part_size_ - 3);
      bits = (bits & ~second) | (~bits >> 1 & second);
    }
    std::memcpy(element, &bits, part_size_);
  }
}

void TrialValues::write_reduced(int block, std::int64_t index, std::byte* element) const {
  for (int part = 0; part < parts_; ++part, element += part_size_) {
    std::int64_t result = operand(0, block, index * parts_ + part);
    for (int sender = 1; sender < world_; ++sender) {
      result = reduce_pair(reduction_, result, operand(sender, block, index * parts_ + part));
    }
    write_number(static_cast<double>(result) / (reduction_ == Reduction::kAvg ? world_ : 1), element);
  }
}

bool TrialValues::is_right(const std::byte* expected, const std::byte* actual) const {
  const bool is_rounded = reduction_ == Reduction::kAvg && !std::has_single_bit(static_cast<unsigned>(world_));
  for (int part = 0; part < parts_; ++part) {
    std::uint64_t one = 0;
    std::uint64_t other = 0;
    std::memcpy(&one, expected + part * part_size_, part_size_);
    std::memcpy(&other, actual + part * part_size_, part_size_);
    if (std::max(one, other) - std::min(one, other) > (is_rounded ? kAverageUlps : 0)) {
      return false;
    }
  }
  return true;
}

}  // namespace rankwise::failure
