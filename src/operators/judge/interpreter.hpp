#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "operators/log.hpp"

namespace rankwise::operators {

/// What only Python knows. All but the first are called only on threads for which the first returns true.
struct Interpreter {
  /// False on the threads of a backend, which could deadlock by waiting for Python. Their calls are not judged.
  std::function<bool()> is_reachable;
  /// The current call has made the autograd node with this sequence number.
  std::function<void(std::uint64_t)> note_node;
  /// A finding with the current call's ranks, step, phase, module and source line.
  std::function<report::Finding()> locate;
  /// The lower precision that the program allows a device for "matmul" or "conv": "tf32", "bf16" or any other word for
  /// none.
  std::function<std::string(at::Device, const char* kind)> allowed_precision;
  std::function<bool(at::Device)> is_capturing;
  /// In the traced step, inside a module: a result with its module, its source line and its pass.
  std::function<std::optional<TracedResult>()> traced_place;
};

}  // namespace rankwise::operators
