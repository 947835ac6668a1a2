#pragma once

#include <memory>
#include <string>

#include "rankwise/compare.hpp"
#include "tensor/aten/dtype.hpp"
#include "tensor/source.hpp"

// The comparison of two tensors' values, after their attributes have been checked in C++ or in Python.
namespace rankwise::testing {

struct ValueOptions {
  double rtol = 0;
  double atol = 0;
  bool equal_nan = false;
  std::string identifier;  ///< Replaces "Tensor-likes" or "Scalars" unless it is empty.
  bool indices = false;    ///< The values are a sparse tensor's indices, to which no tolerance would apply.
  std::string rtol_text;   ///< How the message prints each tolerance. If empty, it is printed as a float.
  std::string atol_text;
};

/// PyTorch compares float8 tensors bit for bit, and refuses any tolerance for them.
bool is_float8(at::ScalarType type);

/// The looser of the two dtypes' default tolerances.
ValueOptions default_options(at::ScalarType actual, at::ScalarType expected);

/// The dtype to which torch.testing.assert_close would promote both. Throws c10::Error if there is no such dtype.
at::ScalarType common_type(at::ScalarType actual, at::ScalarType expected);

/// A TensorSource of a strided tensor's values, dequantized and converted to `type`. A plain CPU tensor of that type is
/// read in place, and must outlive the source. Any other tensor is copied through ATen, one box at a time. Throws
/// std::invalid_argument if `type` has no DType or the tensor's memory was freed.
std::unique_ptr<tensor::TensorSource> source_of(const at::Tensor& tensor, at::ScalarType type);

/// Compares the values of two strided tensors of one shape, on any devices and in their common dtype.
CompareResult compare_values(const at::Tensor& actual, const at::Tensor& expected, const ValueOptions& options);

}  // namespace rankwise::testing
