#pragma once

#include <ATen/core/Tensor.h>

#include <span>

// Copying, reading and measuring tensors with our own loops, since any kernel of a narrower dtype may be the faulty
// one.
namespace rankwise::operators {

/// A tensor over `storage`, made without calling an operator. `offset` is in elements.
at::Tensor view_of(const c10::Storage& storage, at::ScalarType type, at::IntArrayRef shape, at::IntArrayRef strides,
                   std::int64_t offset);

/// The bytes of its storage from the tensor's first element to the end of its last.
std::pair<std::int64_t, std::int64_t> byte_range(const at::Tensor& tensor);

/// Uninitialised memory on the host.
c10::Storage host_memory(std::int64_t bytes);

inline const std::byte* bytes_of(const c10::Storage& storage) { return static_cast<const std::byte*>(storage.data()); }
inline std::byte* mutable_bytes_of(const c10::Storage& storage) {
  return static_cast<std::byte*>(storage.mutable_data());
}

/// Some bytes of a storage, copied to the host after the work of the current stream, and filled up to `size` with a
/// pattern.
c10::Storage copy_to_host(const c10::Storage& storage, std::int64_t begin, std::int64_t end, std::int64_t size);

/// A copy on the host, with the same strides.
at::Tensor copy_to_host(const at::Tensor& tensor);

/// Whether this file can read the dtype's values.
bool is_readable(at::ScalarType type);

// The functions below take tensors on the host.

/// A dense copy, in the tensor's own dtype. It is contiguous, unless it `keeps_order` of the dimensions in memory.
at::Tensor packed(const at::Tensor& tensor, bool keeps_order = false);

bool have_equal_bits(const at::Tensor& first, const at::Tensor& second);

/// A copy in float64 or complex128. It is contiguous, unless `keeps_order` is set and the tensor is dense.
at::Tensor widened(const at::Tensor& tensor, bool keeps_order = false);

/// A contiguous copy in float64, with a last dimension of 2 if the tensor is complex.
at::Tensor real_numbers(const at::Tensor& tensor);

/// Rounds a contiguous float64 or complex128 tensor in place to the values of a floating or complex `type`.
void round_to(at::ScalarType type, const at::Tensor& wide);

/// Moves each element of a dense float64 or complex128 tensor away from zero by r * `size` * (its magnitude + `shift`),
/// with its own 0.5 <= |r| <= 1. If `only_shrinks`, r * `size` is always negative.
void perturb(const at::Tensor& wide, double size, double shift, std::uint64_t seed, bool only_shrinks);

/// The real numbers in a dense float64 or complex128 tensor, in the order of memory.
std::span<double> numbers_of(const at::Tensor& wide);

/// The size of the typical number, whatever the zeros and the few huge ones, such as those of a mask.
double typical_size(std::span<const double> numbers);

struct Extent {
  double largest = 0;  ///< Of the finite magnitudes.
  bool has_nan = false;
  bool is_finite = true;
};

Extent extent_of(const at::Tensor& tensor);

/// Errors, each divided by what one rounding explains.
struct Ratios {
  double worst = 0;  ///< Infinite if any is NaN.
  double root_mean_square = 0;
};

/// One rounding explains `unit` times the element of `expected`, and at least `least`. The shapes are equal.
Ratios error_ratios(const at::Tensor& actual, const at::Tensor& expected, double unit, double least);

}  // namespace rankwise::operators
