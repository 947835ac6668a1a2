#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "tensor/view.hpp"

namespace rankwise::tensor {

/// A tensor that keeps its memory alive: a read-only file mapping, or a buffer. Copies share it.
struct Tensor : TensorView {
  std::shared_ptr<const void> owner;
};

/// Maps the file and returns its tensors by name. Throws an Error that names the file if it is not whole and valid.
std::map<std::string, Tensor> map_safetensors(const std::filesystem::path& file);

/// What a file begins with whose tensors' bytes follow in this order. Their data is not read.
std::string safetensors_header(std::span<const std::pair<std::string, TensorView>> tensors);

/// Writes a file that holds one tensor. It appears under its name only when it is whole, and nothing is left when
/// the write fails. Several processes may write the same file at once.
void write_safetensors(const std::filesystem::path& file, const std::string& name, const TensorView& tensor);

}  // namespace rankwise::tensor
