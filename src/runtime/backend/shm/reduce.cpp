#include "runtime/backend/shm/reduce.hpp"

#include <cfenv>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "runtime/backend/shm/segment.hpp"

namespace rankwise::runtime {
namespace {

using tensor::DType;

// A format says how values are stored, and in which type they are reduced.
template <typename T>
struct Plain {
  using Stored = T;
  using Wide = T;
  static Wide widen(Stored value) { return value; }
  static Stored narrow(Wide value) {
    if constexpr (std::is_floating_point_v<T>) {
      return std::isnan(value) ? std::numeric_limits<T>::quiet_NaN() : value;
    }
    return value;
  }
};

struct Boolean : Plain<std::uint8_t> {
  static Wide widen(Stored value) { return value != 0 ? 1 : 0; }
};

struct BFloat16 {
  using Stored = std::uint16_t;
  using Wide = float;
  static Wide widen(Stored value) { return std::bit_cast<float>(std::uint32_t{value} << 16U); }
  static Stored narrow(Wide value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    return static_cast<Stored>(value != value ? 0x7FC0 : (bits + 0x7FFF + ((bits >> 16U) & 1U)) >> 16U);
  }
};

struct Float16 {
  using Stored = std::uint16_t;
  using Wide = float;
  static Wide widen(Stored value) {
    // Read as a float32, the exponent and fraction are too small by the difference of the two biases.
    const std::uint32_t shifted = (value & 0x7FFFU) << 13U;
    const auto finite = std::bit_cast<std::uint32_t>(std::bit_cast<float>(shifted) * 0x1p112F);
    return std::bit_cast<float>(((value & 0x8000U) << 16U) | finite | (shifted >= 0x0F800000 ? 0x7F800000U : 0));
  }
  static Stored narrow(Wide value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t size = bits & 0x7FFFFFFFU;
    // Near 0.5, float32 has the spacing of subnormal float16, so the addition does the rounding.
    const std::uint32_t subnormal = std::bit_cast<std::uint32_t>(std::bit_cast<float>(size) + 0.5F) - 0x3F000000U;
    const std::uint32_t normal = (size - (112U << 23U) + 0xFFF + ((size >> 13U) & 1U)) >> 13U;
    const std::uint32_t magnitude = size < 0x38800000 ? subnormal : std::min(normal, 0x7C00U);
    return static_cast<Stored>(size > 0x7F800000 ? 0x7E00 : ((bits >> 16U) & 0x8000U) | magnitude);
  }
};

/// The type in which T's sums and products wrap instead of overflowing.
template <typename T>
using Wrapping = std::conditional_t<std::is_floating_point_v<T>, T,
                                    std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>>;

template <typename T>
void combine(Reduction reduction, T* __restrict left, const T* __restrict right, size_t count) {
  const auto each = [&](auto operation) {
    for (size_t i = 0; i < count; ++i) {
      left[i] = static_cast<T>(operation(left[i], right[i]));
    }
  };
  if constexpr (std::is_integral_v<T>) {
    if (reduction == Reduction::kAnd) {
      return each([](T a, T b) { return a & b; });
    }
    if (reduction == Reduction::kOr) {
      return each([](T a, T b) { return a | b; });
    }
    if (reduction == Reduction::kXor) {
      return each([](T a, T b) { return a ^ b; });
    }
  }
  switch (reduction) {
    case Reduction::kProduct:
      return each([](T a, T b) { return static_cast<Wrapping<T>>(a) * static_cast<Wrapping<T>>(b); });
    case Reduction::kMin:
      return each([](T a, T b) { return b < a || std::isnan(b) ? b : a; });
    case Reduction::kMax:
      return each([](T a, T b) { return b > a || std::isnan(b) ? b : a; });
    default:
      return each([](T a, T b) { return static_cast<Wrapping<T>>(a) + static_cast<Wrapping<T>>(b); });
  }
}

/// Walks the tree for one block of elements at a time, so that the partial results stay in the L1 cache.
template <typename Format>
class BlockReducer {
  using Stored = Format::Stored;
  using Wide = Format::Wide;
  static constexpr size_t kBlock = 2048 / sizeof(Wide);

 public:
  explicit BlockReducer(const Operands& operands) : operands_(operands) {}

  void run(size_t from, size_t bytes, std::byte* output, std::byte* copy) {
    for (offset_ = from; offset_ < bytes; offset_ += kBlock * sizeof(Stored)) {
      count_ = std::min(kBlock, (bytes - offset_) / sizeof(Stored));
      subtree(0, operands_.inputs.size(), 0);
      store(output + offset_);
      if (copy != nullptr) {
        std::memcpy(copy + offset_, output + offset_, count_ * sizeof(Stored));
      }
    }
  }

 private:
  void subtree(size_t first, size_t leaves, size_t depth) {
    if (leaves == 1) {
      return load(first, partial_[depth].data());
    }
    const size_t left = left_leaves(leaves);
    subtree(first, left, depth);
    subtree(first + left, leaves - left, depth + 1);
    combine(operands_.reduction, partial_[depth].data(), partial_[depth + 1].data(), count_);
  }

  // Tensors made from foreign buffers need not be aligned, hence the copies.
  void load(size_t leaf, Wide* __restrict values) const {
    const std::byte* input = operands_.inputs[leaf] + offset_;
    const size_t count = count_;
    for (size_t i = 0; i < count; ++i) {
      Stored value;
      std::memcpy(&value, input + (i * sizeof value), sizeof value);
      values[i] = Format::widen(value);
    }
    if constexpr (std::is_floating_point_v<Wide>) {
      if (operands_.reduction == Reduction::kPremultipliedSum) {
        const auto factor = static_cast<Wide>(operands_.factors[leaf]);
        std::for_each(values, values + count, [=](Wide& value) { value *= factor; });
      }
    }
  }

  void store(std::byte* __restrict output) {
    Wide* values = partial_[0].data();
    const size_t count = count_;
    if (operands_.reduction == Reduction::kAverage) {
      // The number of ranks may not fit a narrow integer.
      const auto leaves = static_cast<std::common_type_t<Wide, int>>(operands_.inputs.size());
      std::for_each(values, values + count, [=](Wide& value) { value = static_cast<Wide>(value / leaves); });
    }
    for (size_t i = 0; i < count; ++i) {
      const Stored value = Format::narrow(values[i]);
      std::memcpy(output + (i * sizeof value), &value, sizeof value);
    }
  }

  const Operands& operands_;
  size_t offset_ = 0;
  size_t count_ = 0;
  std::array<std::array<Wide, kBlock>, std::bit_width(unsigned{kMaxLeaves})> partial_;
};

void reduce_by_blocks(Operands operands, size_t from, size_t bytes, std::byte* output, std::byte* copy) {
  const auto as = [&]<typename Format>(Format) { BlockReducer<Format>(operands).run(from, bytes, output, copy); };
  switch (operands.dtype) {
    case DType::kF64:
      return as(Plain<double>());
    case DType::kF32:
      return as(Plain<float>());
    case DType::kF16:
      return as(Float16());
    case DType::kBF16:
      return as(BFloat16());
    case DType::kI64:
      return as(Plain<std::int64_t>());
    case DType::kI32:
      return as(Plain<std::int32_t>());
    case DType::kI16:
      return as(Plain<std::int16_t>());
    case DType::kI8:
      return as(Plain<std::int8_t>());
    case DType::kU64:
      return as(Plain<std::uint64_t>());
    case DType::kU32:
      return as(Plain<std::uint32_t>());
    case DType::kU16:
      return as(Plain<std::uint16_t>());
    case DType::kBool:
      operands.reduction = operands.reduction == Reduction::kSum ? Reduction::kOr : operands.reduction;
      return as(Boolean());
    default:
      return as(Plain<std::uint8_t>());
  }
}

}  // namespace

bool reducible(DType dtype, Reduction reduction) {
  const bool floating = tensor::is_floating(dtype);
  if (tensor::is_complex(dtype) || (floating && tensor::size_of(dtype) == 1)) {
    return false;
  }
  switch (reduction) {
    case Reduction::kAnd:
    case Reduction::kOr:
    case Reduction::kXor:
      return !floating;
    case Reduction::kAverage:
      return dtype != DType::kBool;
    case Reduction::kPremultipliedSum:
      return floating;
    default:
      return reduction != Reduction::kNone;
  }
}

void reduce(const Operands& operands, size_t bytes, std::byte* output, std::byte* copy) {
  // Suspends torch.set_flush_denormal. That setting is per thread, and any thread may reduce.
  const volatile float smallest = std::numeric_limits<float>::min();
  const bool flushes = smallest * 0.5F == 0.0F;
  std::fenv_t saved{};
  if (flushes) {
    std::fegetenv(&saved);
    std::fesetenv(FE_DFL_ENV);
  }
  const size_t done = bytes < kCacheLine ? 0 : sum_whole_vectors(operands, bytes, output, copy);
  if (done < bytes) {
    reduce_by_blocks(operands, done, bytes, output, copy);
  }
  if (flushes) {
    std::fesetenv(&saved);
  }
}

}  // namespace rankwise::runtime
