#pragma once

#include <string>

namespace at {
class Tensor;
}  // namespace at

// Extra points of comparison in a C++ program.
namespace rankwise {

/// Adds a point of comparison for `rankwise check`, and otherwise does nothing. Call it from the thread that trains.
void mark(const std::string& name, const at::Tensor& tensor);

}  // namespace rankwise
