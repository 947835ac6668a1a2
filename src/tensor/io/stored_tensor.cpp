#include "tensor/io/stored.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "tensor/strided.hpp"

namespace rankwise::tensor {
namespace {

constexpr size_t kMostDimensions = 64;  // NumPy's limit.
constexpr size_t kMostDescriptors = 64;
constexpr std::int64_t kLargestScratch = std::int64_t{64} << 10;
constexpr std::int64_t kBytesPerCall = 2048;  // Reading this much more costs about as much as another system call.
// A stride of zero lets four bytes claim more elements than could be compared in a lifetime.
constexpr std::int64_t kMostRepeated = std::int64_t{1} << 32;

void require_inside(const StoredTensor& tensor, const Chunk& chunk) {
  const size_t rank = tensor.shape.size();
  const auto& [origin, extent] = chunk.box;
  if (origin.size() != rank || extent.size() != rank || chunk.strides.size() != rank) {
    throw base::Error(fmt::format("it has {} dimensions, and one of its chunks has another number", rank));
  }
  for (size_t i = 0; i < rank; ++i) {
    if (origin[i] < 0 || extent[i] < 0 || extent[i] > tensor.shape[i] - origin[i]) {
      throw base::Error(fmt::format("its chunk [{}] at [{}] lies outside its shape [{}]", fmt::join(extent, ", "),
                                    fmt::join(origin, ", "), fmt::join(tensor.shape, ", ")));
    }
  }
  if (numel_of(extent) == 0) {
    return;
  }
  const std::int64_t size = chunk.container->size;
  const std::int64_t room = chunk.offset < 0 || chunk.offset > size
                                ? 0
                                : (size - chunk.offset) / static_cast<std::int64_t>(size_of(tensor.dtype));
  std::int64_t span = 1;
  bool fits = true;
  for (size_t i = 0; i < rank && fits; ++i) {
    std::int64_t reach = 0;
    fits = chunk.strides[i] >= 0 && chunk.strides[i] <= room &&
           !__builtin_mul_overflow(extent[i] - 1, chunk.strides[i], &reach) &&
           !__builtin_add_overflow(span, reach, &span);
  }
  if (!fits || span > room) {
    throw base::Error(
        fmt::format("its data does not fit in {}, which is truncated to {} bytes", chunk.container->name, size));
  }
  if (numel_of(extent) > std::max(span, kMostRepeated)) {
    throw base::Error(fmt::format("it repeats {} stored elements to make {}", span, numel_of(extent)));
  }
}

/// The elements in both boxes. Returns whether there are any.
bool intersect(const Box& a, const Box& b, Box& both) {
  both.origin.resize(a.origin.size());
  both.extent.resize(a.origin.size());
  for (size_t i = 0; i < a.origin.size(); ++i) {
    both.origin[i] = std::max(a.origin[i], b.origin[i]);
    both.extent[i] = std::min(a.origin[i] + a.extent[i], b.origin[i] + b.extent[i]) - both.origin[i];
    if (both.extent[i] <= 0) {
      return false;
    }
  }
  return true;
}

// Sweeps along the dimension that is cut most often, so that thousands of shards need not meet in pairs.
void require_disjoint(std::vector<const Box*> boxes, size_t rank) {
  size_t axis = 0;
  size_t most_cuts = 0;
  for (size_t i = 0; i < rank; ++i) {
    std::set<std::int64_t> cuts;
    for (const Box* box : boxes) {
      cuts.insert(box->origin[i]);
    }
    axis = cuts.size() > most_cuts ? i : axis;
    most_cuts = std::max(most_cuts, cuts.size());
  }
  const auto start = [&](const Box* box) { return rank == 0 ? 0 : box->origin[axis]; };
  std::sort(boxes.begin(), boxes.end(), [&](const Box* a, const Box* b) { return start(a) < start(b); });
  Box both;
  for (size_t i = 0; i < boxes.size(); ++i) {
    const std::int64_t end = start(boxes[i]) + (rank == 0 ? 1 : boxes[i]->extent[axis]);
    for (size_t j = i + 1; j < boxes.size() && start(boxes[j]) < end; ++j) {
      if (intersect(*boxes[i], *boxes[j], both)) {
        throw base::Error(fmt::format("two of its chunks overlap at [{}]", fmt::join(both.origin, ", ")));
      }
    }
  }
}

/// Copies a strided part of a file into memory, halving it until a piece is worth one system call.
struct Gather {
  const Chunk& chunk;
  const base::Descriptor& fd;
  std::int64_t width;
  const Shape& to_strides;
  Shape& extent;
  std::vector<std::byte>& scratch;

  void copy(std::int64_t offset, std::byte* to) {
    const Shape& strides = chunk.strides;
    const std::int64_t count = numel_of(extent);
    if (is_row_major(extent, strides) && is_row_major(extent, to_strides)) {
      chunk.container->read(fd, offset, count * width, to);
      return;
    }
    std::int64_t span = width;
    std::int64_t runs = count;
    size_t slowest = extent.size();
    for (size_t i = 0; i < extent.size(); ++i) {
      span += (extent[i] - 1) * strides[i] * width;
      runs /= strides[i] == 1 ? extent[i] : 1;
      if (extent[i] > 1 && (slowest == extent.size() || strides[i] > strides[slowest])) {
        slowest = i;
      }
    }
    if (span <= std::min(kLargestScratch, (count * width) + (runs * kBytesPerCall))) {
      scratch.resize(std::max<size_t>(scratch.size(), span));
      chunk.container->read(fd, offset, span, scratch.data());
      copy_strided(extent, width, scratch.data(), strides, to, to_strides);
      return;
    }
    const std::int64_t whole = extent[slowest];
    const std::int64_t half = whole / 2;
    extent[slowest] = half;
    copy(offset, to);
    extent[slowest] = whole - half;
    copy(offset + (half * strides[slowest] * width), to + (half * to_strides[slowest] * width));
    extent[slowest] = whole;
  }
};

template <size_t kWidth>
void swap_bytes(std::byte* data, size_t size) {
  for (size_t i = 0; i < size; i += kWidth) {
    std::reverse(data + i, data + i + kWidth);
  }
}

}  // namespace

std::int64_t checked_bytes(DType dtype, const Shape& shape) {
  if (shape.size() > kMostDimensions) {
    throw base::Error(fmt::format("it has {} dimensions, and at most {} are read", shape.size(), kMostDimensions));
  }
  // Empty dimensions count as 1, so that no product of some of the dimensions can overflow later.
  auto extent = static_cast<std::int64_t>(size_of(dtype));
  for (const std::int64_t dimension : shape) {
    if (dimension < 0) {
      throw base::Error("its shape has a negative dimension");
    }
    if (__builtin_mul_overflow(extent, std::max<std::int64_t>(dimension, 1), &extent)) {
      throw base::Error("the size of its shape overflows");
    }
  }
  return numel_of(shape) == 0 ? 0 : extent;
}

StoredTensor whole_tensor(DType dtype, const Shape& shape, const SharedContainer& container, std::int64_t offset) {
  return {dtype, shape, {Chunk{container, offset, {Shape(shape.size(), 0), shape}, row_major_strides(shape)}}};
}

void require_valid(const StoredTensor& tensor) {
  checked_bytes(tensor.dtype, tensor.shape);
  std::vector<const Box*> boxes;
  for (const Chunk& chunk : tensor.chunks) {
    require_inside(tensor, chunk);
    if (numel_of(chunk.box.extent) > 0) {
      boxes.push_back(&chunk.box);
    }
  }
  require_disjoint(boxes, tensor.shape.size());
  std::int64_t covered = 0;
  for (const Box* box : boxes) {
    covered += numel_of(box->extent);
  }
  if (covered != numel_of(tensor.shape)) {
    throw base::Error(fmt::format("its chunks cover only {} of its {} elements", covered, numel_of(tensor.shape)));
  }
}

StoredSource::StoredSource(const StoredTensor& tensor)
    : TensorSource(tensor.dtype, tensor.shape, Access::kFile,
                   tensor.chunks.size() == 1 ? tensor.chunks[0].strides : row_major_strides(tensor.shape)),
      tensor_(tensor) {}

std::shared_ptr<const base::Descriptor> StoredSource::descriptor_of(const Container& container) const {
  const std::scoped_lock lock(mutex_);
  if (const auto found = open_.find(&container); found != open_.end()) {
    return found->second;
  }
  if (open_.size() == kMostDescriptors) {
    open_.clear();
  }
  return open_.emplace(&container, std::make_shared<base::Descriptor>(container.open())).first->second;
}

const std::byte* StoredSource::read(const Box& box, std::byte* buffer) const {
  const auto width = static_cast<std::int64_t>(size_of(dtype()));
  const Shape to_strides = row_major_strides(box.extent);
  std::vector<std::byte> scratch;
  Box part;
  for (const Chunk& chunk : tensor_.chunks) {
    if (!intersect(box, chunk.box, part)) {
      continue;
    }
    std::int64_t from = 0;
    std::int64_t to = 0;
    for (size_t i = 0; i < part.origin.size(); ++i) {
      from += (part.origin[i] - chunk.box.origin[i]) * chunk.strides[i];
      to += (part.origin[i] - box.origin[i]) * to_strides[i];
    }
    const auto fd = descriptor_of(*chunk.container);
    Gather{chunk, *fd, width, to_strides, part.extent, scratch}.copy(chunk.offset + (from * width),
                                                                     buffer + (to * width));
  }
  if (const size_t unit = size_of(part_of(dtype())); tensor_.big_endian && unit > 1) {
    const auto swap = unit == 2 ? swap_bytes<2> : unit == 4 ? swap_bytes<4> : swap_bytes<8>;
    swap(buffer, numel_of(box.extent) * width);
  }
  return buffer;
}

}  // namespace rankwise::tensor
