#pragma once

#include <functional>
#include <optional>

#include "check/trace/events.hpp"
#include "tensor/sketch/sketch.hpp"

namespace rankwise::check {

/// This rank's part of a tensor. `to_host` is called only if the values are needed, and owns the memory it returns.
struct LocalTensor {
  std::function<tensor::TensorView()> to_host;
  std::int64_t elements = 0;
  std::optional<Placement> placement{};
  /// If set, copies the values without waiting for their device, and returns a `to_host` for the copy.
  std::function<std::function<tensor::TensorView()>()> snapshot{};
  tensor::Shape shape{};  ///< Of what `to_host` returns. Empty for a tensor that is never sketched.
  tensor::DType dtype = tensor::DType::kF32;
  /// Set for a tensor on an accelerator. Starts a sketch there, and returns a function that waits for it.
  std::function<std::function<tensor::Sketch()>(const tensor::SketchFrame&, std::int64_t sample_stride)>
      sketch_on_device{};
};

}  // namespace rankwise::check
