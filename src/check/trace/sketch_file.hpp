#pragma once

#include <filesystem>

#include "check/trace/events.hpp"
#include "check/trace/store.hpp"
#include "tensor/sketch/sketch.hpp"

// A sketch as a safetensors file, which docs/reference/formats.md describes.
namespace rankwise::check {

/// Rounds the sums to float32 unless `is_float64`, or unless they would lose more than their last digits.
void write_sketch(const std::filesystem::path& file, const tensor::Sketch& sketch, bool is_float64);

/// The sketch that `event` names. Throws Error unless it fits the event's shape and placement.
tensor::Sketch open_sketch(const TensorStore& store, const TensorEvent& event);

}  // namespace rankwise::check
