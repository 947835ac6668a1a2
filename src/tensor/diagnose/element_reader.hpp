#pragma once

#include <cstdint>
#include <optional>
#include <unordered_map>
#include <vector>

#include "tensor/source.hpp"

namespace rankwise::tensor {

/// Reads single elements of a tensor, and only so many: each read may be a system call or a copy from a device.
class Probe {
 public:
  explicit Probe(const TensorSource& source);

  /// The element at a row-major index, or nothing once the reads are spent.
  std::optional<Value> at(std::int64_t index);

  /// Up to `most` elements from `index` on, as far as the end of its row. Not counted against the reads.
  [[nodiscard]] std::vector<Value> run(std::int64_t index, std::int64_t most) const;

 private:
  const TensorSource& source_;
  std::vector<std::byte> buffer_;
  const std::byte* whole_ = nullptr;  ///< A small tensor is read once.
  std::unordered_map<std::int64_t, Value> seen_;
};

}  // namespace rankwise::tensor
