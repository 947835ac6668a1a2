#pragma once

#include <filesystem>
#include <span>

#include "tensor/io/stored_tensor.hpp"

// Reading and writing the safetensors format.
namespace rankwise::tensor {

/// A tensor that keeps its memory alive: a read-only file mapping, or a buffer. Copies share it.
struct Tensor : TensorView {
  std::shared_ptr<const void> owner;
};

/// Maps the file and returns its tensors by name. Throws an Error that names the file if it is truncated or invalid.
std::map<std::string, Tensor> map_safetensors(const std::filesystem::path& file);

/// Reads the header only. Its Errors do not name the file; the caller adds that.
StoredTensors index_safetensors(const SharedFile& file);

/// The length prefix and header of a file that holds `tensors` in this order. Their data is not read.
std::string safetensors_header(std::span<const std::pair<std::string, TensorView>> tensors);

/// Atomically writes a file that holds one tensor, and leaves nothing behind on failure. Several processes may write
/// the same file at once.
void write_safetensors(const std::filesystem::path& file, const std::string& name, const TensorView& tensor);

}  // namespace rankwise::tensor
