#pragma once

#include <string>

#include "tensor/view.hpp"

// Formats values as Python prints them, to reproduce PyTorch's messages.
namespace rankwise::tensor {

/// "2.0", "1e-05", "nan".
std::string python_float(double value);

/// An element after Tensor.item(): "True", "-3", "0.5", "(1+2j)".
std::string python_item(DType dtype, const Value& value);

/// "(1,)", "(0, 3)".
std::string python_tuple(const Shape& position);

}  // namespace rankwise::tensor
