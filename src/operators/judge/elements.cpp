#include "operators/judge/elements.hpp"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/view_as_real.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/threads.hpp"
#include "tensor/aten/dtype.hpp"
#include "tensor/strided.hpp"

namespace rankwise::operators {
namespace {

constexpr std::int64_t kChunk = std::int64_t{1} << 18;

// Calls work(begin, end) for consecutive parts of [0, count), on several threads if there are many.
void in_chunks(std::int64_t count, const auto& work) {
  base::for_each_chunk((count + kChunk - 1) / kChunk,
                       [&](std::int64_t chunk) { work(chunk * kChunk, std::min(count, (chunk + 1) * kChunk)); });
}

// Calls `work` with a pointer to the real numbers of a dense tensor.
void with_numbers(const at::Tensor& tensor, const auto& work) {
  const void* data = tensor.const_data_ptr();
  switch (c10::toRealValueType(tensor.scalar_type())) {
    case at::kFloat:
      return work(static_cast<const float*>(data));
    case at::kBFloat16:
      return work(static_cast<const at::BFloat16*>(data));
    case at::kHalf:
      return work(static_cast<const at::Half*>(data));
    default:
      return work(static_cast<const double*>(data));
  }
}

bool has_own_loops(at::ScalarType type) {
  type = c10::toRealValueType(type);
  return type == at::kFloat || type == at::kBFloat16 || type == at::kHalf || type == at::kDouble;
}

at::Tensor host_tensor(at::ScalarType type, at::IntArrayRef shape, at::IntArrayRef strides) {
  return view_of(host_memory(c10::multiply_integers(shape) * static_cast<std::int64_t>(c10::elementSize(type))), type,
                 shape, strides, 0);
}

// A dense copy with the given strides, or the tensor itself if it has them.
at::Tensor with_strides(const at::Tensor& tensor, at::IntArrayRef strides, bool always_copies = false) {
  bool is_same = !always_copies;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    is_same &= tensor.size(dim) == 1 || tensor.stride(dim) == strides[dim];
  }
  if (is_same) {
    return tensor;
  }
  at::Tensor copy = host_tensor(tensor.scalar_type(), tensor.sizes(), strides);
  if (tensor.numel() > 0) {
    tensor::copy_strided(tensor.sizes().vec(), tensor.element_size(),
                         static_cast<const std::byte*>(tensor.const_data_ptr()), tensor.strides().vec(),
                         mutable_bytes_of(copy.storage()), strides.vec());
  }
  return copy;
}

template <typename Number>
[[gnu::always_inline]] inline std::pair<double, double> sum_ratios(const Number* actual, const double* expected,
                                                                   std::int64_t count, double unit, double least) {
  double worst = 0;
  double squares = 0;
#pragma omp simd reduction(max : worst) reduction(+ : squares)
  for (std::int64_t i = 0; i < count; ++i) {
    const auto value = static_cast<double>(actual[i]);
    const double explained = unit * std::abs(expected[i]);
    const double quotient = std::abs(value - expected[i]) / (explained > least ? explained : least);
    const double ratio = value == expected[i] ? 0 : quotient;
    worst = ratio > worst ? ratio : worst;
    squares += ratio * ratio;
  }
  return {worst, squares};
}

}  // namespace

at::Tensor view_of(const c10::Storage& storage, at::ScalarType type, at::IntArrayRef shape, at::IntArrayRef strides,
                   std::int64_t offset) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(type, at::kStrided, storage.device()));
  at::Tensor view =
      at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys, c10::scalarTypeToTypeMeta(type));
  view.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides, offset);
  return view;
}

std::pair<std::int64_t, std::int64_t> byte_range(const at::Tensor& tensor) {
  std::int64_t last = 0;
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  const std::int64_t begin = tensor.storage_offset() * tensor.element_size();
  return tensor.numel() == 0 ? std::pair<std::int64_t, std::int64_t>{}
                             : std::pair(begin, begin + ((last + 1) * tensor.element_size()));
}

c10::Storage host_memory(std::int64_t bytes) {
  constexpr std::int64_t kHugePage = std::int64_t{2} << 20;
  constexpr std::uintptr_t kPage = 4096;
  c10::Storage memory(c10::Storage::use_byte_size_t{}, bytes, c10::GetCPUAllocator(), /*resizable=*/true);
  // With small pages, the faults of fresh memory cost more than the loops that fill it.
  if (bytes >= 2 * kHugePage) {
    ::madvise(mutable_bytes_of(memory) - (reinterpret_cast<std::uintptr_t>(memory.data()) % kPage), bytes,
              MADV_HUGEPAGE);
  }
  return memory;
}

c10::Storage copy_to_host(const c10::Storage& storage, std::int64_t begin, std::int64_t end, std::int64_t size) {
  constexpr std::byte kPattern{0x41};  // In every floating dtype, an ordinary number that is not zero.
  c10::Storage copy = host_memory(size);
  std::fill(mutable_bytes_of(copy) + (end - begin), mutable_bytes_of(copy) + size, kPattern);
  if (storage.device().is_cpu()) {
    std::byte* to = mutable_bytes_of(copy);
    const std::byte* from = bytes_of(storage) + begin;
    in_chunks(end - begin,
              [&](std::int64_t first, std::int64_t last) { std::memcpy(to + first, from + first, last - first); });
  } else if (end > begin) {
    view_of(copy, at::kByte, end - begin, 1, 0).copy_(view_of(storage, at::kByte, end - begin, 1, begin));
  }
  return copy;
}

at::Tensor copy_to_host(const at::Tensor& tensor) {
  const auto [begin, end] = byte_range(tensor);
  at::Tensor copy = view_of(copy_to_host(tensor.storage(), begin, end, end - begin), tensor.scalar_type(),
                            tensor.sizes(), tensor.strides(), 0);
  copy._set_conj(tensor.is_conj());
  copy._set_neg(tensor.is_neg());
  return copy;
}

bool is_readable(at::ScalarType type) { return tensor::dtype_of(type).has_value(); }

at::Tensor packed(const at::Tensor& tensor, bool keeps_order) {
  return with_strides(tensor,
                      keeps_order ? at::infer_dense_strides(tensor.sizes(), tensor.strides())
                                  : tensor::row_major_strides(tensor.sizes().vec()),
                      /*always_copies=*/true);
}

bool have_equal_bits(const at::Tensor& first, const at::Tensor& second) {
  if (first.sizes() != second.sizes() || first.scalar_type() != second.scalar_type()) {
    return false;
  }
  const at::Tensor dense = first.is_non_overlapping_and_dense() ? first : packed(first);
  return first.numel() == 0 || std::memcmp(dense.const_data_ptr(),
                                           with_strides(second, dense.strides()).const_data_ptr(), dense.nbytes()) == 0;
}

at::Tensor widened(const at::Tensor& tensor, bool keeps_order) {
  const at::Tensor dense = keeps_order && tensor.is_non_overlapping_and_dense()
                               ? tensor
                               : with_strides(tensor, tensor::row_major_strides(tensor.sizes().vec()));
  at::Tensor wide = host_tensor(tensor.is_complex() ? at::kComplexDouble : at::kDouble, dense.sizes(), dense.strides());
  const std::span<double> numbers = numbers_of(wide);
  if (has_own_loops(tensor.scalar_type())) {
    with_numbers(dense, [&](const auto* narrow) {
      in_chunks(std::ssize(numbers), [&](std::int64_t begin, std::int64_t end) {
        std::copy(narrow + begin, narrow + end, numbers.begin() + begin);
      });
    });
  } else {
    const tensor::TensorView view{
        tensor::dtype_of(tensor.scalar_type()).value(), {}, static_cast<const std::byte*>(dense.const_data_ptr())};
    for (std::int64_t i = 0; i < std::ssize(numbers); ++i) {
      numbers[i] = view.at(i);
    }
  }
  for (size_t i = 0; (tensor.is_neg() || tensor.is_conj()) && i < numbers.size(); ++i) {
    numbers[i] *= tensor.is_neg() != (tensor.is_conj() && i % 2 == 1) ? -1 : 1;
  }
  return wide;
}

at::Tensor real_numbers(const at::Tensor& tensor) {
  const at::Tensor wide = widened(tensor);
  return wide.is_complex() ? at::view_as_real(wide) : wide;
}

void round_to(at::ScalarType type, const at::Tensor& wide) {
  if (!has_own_loops(type)) {
    wide.copy_(widened(wide.to(type)));
    return;
  }
  const tensor::DType dtype = tensor::dtype_of(c10::toRealValueType(type)).value();
  std::ranges::for_each(numbers_of(wide), [&](double& number) { number = tensor::round_to(dtype, number); });
}

void perturb(const at::Tensor& wide, double size, double shift, std::uint64_t seed, bool only_shrinks) {
  const std::span<double> numbers = numbers_of(wide);
  in_chunks(std::ssize(numbers), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      // The finaliser of SplitMix64.
      std::uint64_t bits = ((seed << 40U) + i + 1) * 0x9E3779B97F4A7C15ULL;
      bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9ULL;
      bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBULL;
      const double step =
          size * (0.5 + (static_cast<double>(bits >> 48U) / 131072)) * ((bits & (1ULL << 40U)) != 0 ? 1 : -1);
      numbers[i] += std::isfinite(numbers[i])
                        ? (only_shrinks ? -std::abs(step) : step) * (numbers[i] + std::copysign(shift, numbers[i]))
                        : 0;
    }
  });
}

std::span<double> numbers_of(const at::Tensor& wide) {
  return {static_cast<double*>(wide.mutable_data_ptr()), wide.nbytes() / sizeof(double)};
}

double typical_size(std::span<const double> numbers) {
  constexpr size_t kSample = 1024;
  constexpr size_t kEnough = 32;
  constexpr double kMostOverMedian = 1000;
  std::vector<double> sizes;
  for (const size_t stride : {(numbers.size() / kSample) | 1U, size_t{1}}) {
    sizes.clear();
    for (size_t i = 0; i < numbers.size() && sizes.size() < 2 * kSample; i += stride) {
      if (numbers[i] != 0 && std::isfinite(numbers[i])) {
        sizes.push_back(std::abs(numbers[i]));
      }
    }
    if (sizes.size() >= kEnough) {
      break;
    }
  }
  if (sizes.empty()) {
    return 0;
  }
  const auto median = sizes.begin() + (std::ssize(sizes) / 2);
  std::ranges::nth_element(sizes, median);
  double squares = 0;
  std::ranges::for_each(sizes, [&](double size) { squares += (size / *median) * (size / *median); });
  return *median * std::min(std::sqrt(squares / static_cast<double>(sizes.size())), kMostOverMedian);
}

Extent extent_of(const at::Tensor& tensor) {
  Extent extent;
  const at::Tensor wide = widened(tensor, /*keeps_order=*/true);
  for (const double number : numbers_of(wide)) {
    extent.has_nan |= std::isnan(number);
    extent.is_finite &= std::isfinite(number);
    extent.largest = std::isfinite(number) ? std::max(extent.largest, std::abs(number)) : extent.largest;
  }
  return extent;
}

Ratios error_ratios(const at::Tensor& actual, const at::Tensor& expected, double unit, double least) {
  const std::span<const double> numbers = numbers_of(expected);
  const bool is_direct = has_own_loops(actual.scalar_type()) && !actual.is_conj() && !actual.is_neg();
  std::vector<std::pair<double, double>> parts((numbers.size() + kChunk - 1) / kChunk);
  with_numbers(with_strides(is_direct ? actual : widened(actual), expected.strides()), [&](const auto* values) {
    in_chunks(std::ssize(numbers), [&](std::int64_t begin, std::int64_t end) {
      parts[begin / kChunk] = sum_ratios(values + begin, &numbers[begin], end - begin, unit, least);
    });
  });
  Ratios ratios;
  double squares = 0;
  for (const auto& [worst, sum] : parts) {
    ratios.worst = std::max(ratios.worst, std::isnan(sum) ? HUGE_VAL : worst);
    squares += sum;
  }
  ratios.root_mean_square =
      std::isnan(squares) ? HUGE_VAL : std::sqrt(squares / static_cast<double>(std::max<size_t>(numbers.size(), 1)));
  return ratios;
}

}  // namespace rankwise::operators
