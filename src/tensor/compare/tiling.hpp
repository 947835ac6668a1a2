#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "tensor/source.hpp"

namespace rankwise::tensor {

/// The same box of two tensors, each row-major. Valid until the visitor returns.
struct Tile {
  const Shape* shape = nullptr;  ///< Of the whole tensors.
  Box box;
  std::int64_t count = 0;
  size_t group = 0;
  const std::byte* actual = nullptr;
  const std::byte* expected = nullptr;

  /// The row-major index in the whole tensor of the tile's element `offset`. It grows with `offset`.
  [[nodiscard]] std::int64_t index_of(std::int64_t offset) const;
};

/// Two tensors that are not empty, cut into boxes that are cheap to read from both. Neighbouring boxes form a group,
/// which one thread reads in order. The cuts do not depend on the number of threads, so neither does a sum by groups.
class Tiling {
 public:
  Tiling(const TensorSource& actual, const TensorSource& expected);

  [[nodiscard]] size_t groups() const { return groups_; }
  [[nodiscard]] size_t threads() const { return threads_; }
  [[nodiscard]] std::int64_t largest() const { return numel_of(extent_); }

  /// Calls `visitor(thread, tile)` on every tile until one call returns false, and says whether none did.
  /// Groups that are not `wanted` are left unread. Rethrows what a source throws.
  bool visit(const std::function<bool(size_t, const Tile&)>& visitor,
             const std::function<bool(size_t)>& wanted = {}) const;

 private:
  void locate(std::int64_t number, Tile& tile) const;

  const TensorSource& actual_;
  const TensorSource& expected_;
  Shape extent_;
  std::int64_t count_ = 1;
  size_t groups_ = 1;
  size_t threads_ = 1;
};

}  // namespace rankwise::tensor
