#include "tensor/compare/tiling.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <memory>

#include "base/threads.hpp"

namespace rankwise::tensor {
namespace {

constexpr std::int64_t kMaxGroups = 256;
constexpr std::int64_t kMegabyte = 1 << 20;

// A thread holds two tiles and a byte for each element, and all threads together stay well under 16 MB.
constexpr std::array<TileBudget, 4> kBudgetByAccess{{
    {kMegabyte / 8, 32},  // kInPlace
    {kMegabyte / 4, 10},  // kGathered
    {kMegabyte / 2, 4},   // kFile
    {2 * kMegabyte, 1},   // kCallerOnly
}};

/// The dimension that `source` is cheapest to read along, among those that `extent` does not yet span.
size_t cheapest_dimension(const TensorSource& source, const Shape& extent) {
  const Shape& strides = source.strides();
  size_t best = extent.size();
  for (size_t i = extent.size(); i-- > 0;) {
    const bool cheaper = best == extent.size() || (!strides.empty() && std::abs(strides[i]) < std::abs(strides[best]));
    best = extent[i] < source.shape()[i] && cheaper ? i : best;
  }
  return best;
}

// The two tensors take turns to double the tile along their cheapest dimension. That gives long runs if their strides
// agree, and squares if one is transposed.
Shape extent_for(const std::array<const TensorSource*, 2>& sources, std::int64_t max_elements) {
  const Shape& shape = sources[0]->shape();
  if (numel_of(shape) <= max_elements) {
    return shape;
  }
  Shape extent(shape.size(), 1);
  for (size_t turn = 0;; ++turn) {
    const size_t dim = cheapest_dimension(*sources[turn % 2], extent);
    const std::int64_t grown = std::min({2 * extent[dim], shape[dim], max_elements / (numel_of(extent) / extent[dim])});
    if (grown == extent[dim]) {
      return extent;
    }
    extent[dim] = grown;
  }
}

std::int64_t divide_up(std::int64_t total, std::int64_t part) { return (total + part - 1) / part; }

}  // namespace

std::int64_t Tile::index_of(std::int64_t offset) const {
  std::int64_t index = 0;
  std::int64_t stride = 1;
  for (size_t i = shape->size(); i-- > 0; stride *= (*shape)[i]) {
    index += (box.origin[i] + (offset % box.extent[i])) * stride;
    offset /= box.extent[i];
  }
  return index;
}

Tiling::Tiling(const TensorSource& actual, const TensorSource& expected, std::optional<TileBudget> budget)
    : actual_(actual), expected_(expected) {
  const auto width = static_cast<std::int64_t>(size_of(expected.dtype()));
  const auto access = static_cast<size_t>(std::max(actual.access(), expected.access()));
  const auto [bytes, threads] = budget.value_or(kBudgetByAccess.at(access));
  extent_ = extent_for({&expected, &actual}, bytes / std::max<std::int64_t>(width, 2));
  for (size_t i = 0; i < extent_.size(); ++i) {
    count_ *= divide_up(expected.shape()[i], extent_[i]);
  }
  groups_ = static_cast<size_t>(std::min(count_, kMaxGroups));
  threads_ = std::min(base::threads_for(static_cast<size_t>(numel_of(expected.shape()) * width / kMegabyte)), threads);
}

void Tiling::locate(std::int64_t number, Tile& tile) const {
  const Shape& shape = expected_.shape();
  for (size_t i = shape.size(); i-- > 0;) {
    const std::int64_t along = divide_up(shape[i], extent_[i]);
    tile.box.origin[i] = number % along * extent_[i];
    tile.box.extent[i] = std::min(extent_[i], shape[i] - tile.box.origin[i]);
    number /= along;
  }
  tile.count = numel_of(tile.box.extent);
}

bool Tiling::visit(const std::function<bool(size_t, const Tile&)>& visitor,
                   const std::function<bool(size_t)>& wanted) const {
  std::atomic<size_t> next_thread{0};
  std::atomic<size_t> next_group{0};
  std::atomic<bool> stopped{false};
  std::vector<std::exception_ptr> errors(threads_);
  const auto start_of = [&](size_t group) { return count_ * static_cast<std::int64_t>(group) / std::int64_t(groups_); };
  const auto visit_groups = [&](size_t thread) {
    const size_t bytes = static_cast<size_t>(max_tile_elements()) * size_of(expected_.dtype());
    // Uninitialised, so that the buffer of a tensor that is read in place never becomes resident.
    const auto buffers = std::make_unique_for_overwrite<std::byte[]>(2 * bytes);
    Tile tile{.shape = &expected_.shape(), .box = {extent_, extent_}};
    while ((tile.group = next_group++) < groups_) {
      if (wanted && !wanted(tile.group)) {
        continue;
      }
      for (std::int64_t number = start_of(tile.group); number < start_of(tile.group + 1) && !stopped; ++number) {
        locate(number, tile);
        tile.actual = actual_.read(tile.box, buffers.get());
        tile.expected = expected_.read(tile.box, buffers.get() + bytes);
        if (!visitor(thread, tile)) {
          stopped = true;
        }
      }
    }
  };
  base::on_threads(threads_, [&] {
    const size_t thread = next_thread++;
    try {
      visit_groups(thread);
    } catch (...) {
      errors[thread] = std::current_exception();
      stopped = true;
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) {
      std::rethrow_exception(error);
    }
  }
  return !stopped;
}

}  // namespace rankwise::tensor
