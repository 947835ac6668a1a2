#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "tensor/source.hpp"

namespace rankwise::tensor {

/// The same box of two tensors, each row-major. The data is valid until the visitor returns.
struct Tile {
  const Shape* shape = nullptr;  ///< Of the whole tensors.
  Box box;
  std::int64_t count = 0;
  size_t group = 0;
  const std::byte* actual = nullptr;
  const std::byte* expected = nullptr;

  /// The row-major index in the whole tensor of the tile's element `offset`. Monotonic in `offset`.
  [[nodiscard]] std::int64_t index_of(std::int64_t offset) const;
};

struct TileBudget {
  std::int64_t bytes;  ///< The size limit for one tile of one tensor.
  size_t threads;
};

/// Splits two non-empty tensors into tiles that are cheap to read from both. Neighbouring tiles form a group, which one
/// thread reads in order. The groups do not depend on the number of threads, so neither does a sum over groups.
class Tiling {
 public:
  /// The default budget follows the sources' Access.
  Tiling(const TensorSource& actual, const TensorSource& expected, std::optional<TileBudget> budget = {});

  [[nodiscard]] size_t groups() const { return groups_; }
  [[nodiscard]] size_t threads() const { return threads_; }
  [[nodiscard]] std::int64_t max_tile_elements() const { return numel_of(extent_); }

  /// Calls `visitor(thread, tile)` on every tile until a call returns false, and returns whether none did. Groups that
  /// are not `wanted` are skipped. Rethrows what a source throws.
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
