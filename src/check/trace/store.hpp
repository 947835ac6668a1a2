#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "tensor/io/safetensors.hpp"

// The content-addressed tensor files of a trace.
namespace rankwise::check {

/// A 128-bit hash of the dtype, the shape and the bytes, in hexadecimal.
std::string hash_of(const tensor::TensorView& tensor);

/// The tensors and sketches of one trace, each in a file named by its hash, so that equal ones are kept once.
/// Any number of processes may add to it at once.
class TensorStore {
 public:
  /// A tensor that the trace in one of `neighbours` already has is linked instead of written.
  explicit TensorStore(std::filesystem::path trace, std::vector<std::filesystem::path> neighbours = {})
      : trace_(std::move(trace)), neighbours_(std::move(neighbours)) {}

  void add(const std::string& hash, const tensor::TensorView& tensor) const;
  /// Whether the store has the file of that name, if need be by a new link to a neighbour's.
  [[nodiscard]] bool has(const std::string& hash) const;
  [[nodiscard]] tensor::Tensor open(const std::string& hash) const;
  [[nodiscard]] std::filesystem::path file_of(const std::string& hash) const;

 private:
  std::filesystem::path trace_;
  std::vector<std::filesystem::path> neighbours_;
};

/// The one tensor in a file of a store.
tensor::Tensor open_stored_tensor(const std::filesystem::path& file);

}  // namespace rankwise::check
