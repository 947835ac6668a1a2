#include "tensor/io/stored_tensor.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "tensor/io/untrusted_input.hpp"
#include "tensor/strided.hpp"

namespace rankwise::tensor {
namespace {

constexpr size_t kMaxDimensions = 64;  // NumPy's limit.
constexpr size_t kMaxDescriptors = 64;
constexpr std::int64_t kMaxScratchBytes = std::int64_t{64} << 10;
constexpr std::int64_t kBytesPerCall = 2048;  // Reading this much more costs about as much as another system call.
// With a stride of zero, four stored bytes can claim more elements than could ever be compared.
constexpr std::int64_t kMaxRepeatedElements = std::int64_t{1} << 32;

void require_inside(const StoredTensor& tensor, const Chunk& chunk) {
  const size_t ndim = tensor.shape.size();
  const auto& [origin, extent] = chunk.box;
  reject_if(origin.size() != ndim || extent.size() != ndim || chunk.strides.size() != ndim,
            "it has {} dimensions, and one of its chunks has another number", ndim);
  for (size_t i = 0; i < ndim; ++i) {
    reject_if(origin[i] < 0 || extent[i] < 0 || extent[i] > tensor.shape[i] - origin[i],
              "its chunk [{}] at [{}] lies outside its shape [{}]", fmt::join(extent, ", "), fmt::join(origin, ", "),
              fmt::join(tensor.shape, ", "));
  }
  if (numel_of(extent) == 0) {
    return;
  }
  const std::int64_t size = chunk.file->size;
  const std::int64_t capacity = chunk.offset < 0 || chunk.offset > size
                                    ? 0
                                    : (size - chunk.offset) / static_cast<std::int64_t>(size_of(tensor.dtype));
  std::int64_t span = 1;
  bool fits = true;
  for (size_t i = 0; i < ndim && fits; ++i) {
    std::int64_t last_offset = 0;
    fits = chunk.strides[i] >= 0 && chunk.strides[i] <= capacity &&
           !__builtin_mul_overflow(extent[i] - 1, chunk.strides[i], &last_offset) &&
           !__builtin_add_overflow(span, last_offset, &span);
  }
  reject_if(!fits || span > capacity, "its data does not fit in {}, which is truncated to {} bytes", chunk.file->name,
            size);
  reject_if(numel_of(extent) > std::max(span, kMaxRepeatedElements), "it repeats {} stored elements to make {}", span,
            numel_of(extent));
}

/// Sets `both` to the intersection of two boxes, and returns whether it is non-empty.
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

// Sweeps along the dimension with the most distinct origins, which avoids testing every pair of thousands of chunks.
void require_disjoint(std::vector<const Box*> boxes, size_t ndim) {
  size_t axis = 0;
  size_t max_origins = 0;
  for (size_t i = 0; i < ndim; ++i) {
    std::set<std::int64_t> origins;
    for (const Box* box : boxes) {
      origins.insert(box->origin[i]);
    }
    axis = origins.size() > max_origins ? i : axis;
    max_origins = std::max(max_origins, origins.size());
  }
  const auto start = [&](const Box* box) { return ndim == 0 ? 0 : box->origin[axis]; };
  std::sort(boxes.begin(), boxes.end(), [&](const Box* a, const Box* b) { return start(a) < start(b); });
  Box both;
  for (size_t i = 0; i < boxes.size(); ++i) {
    const std::int64_t end = start(boxes[i]) + (ndim == 0 ? 1 : boxes[i]->extent[axis]);
    for (size_t j = i + 1; j < boxes.size() && start(boxes[j]) < end; ++j) {
      if (intersect(*boxes[i], *boxes[j], both)) {
        throw base::Error(fmt::format("two of its chunks overlap at [{}]", fmt::join(both.origin, ", ")));
      }
    }
  }
}

/// Copies a strided box of a chunk into memory, halving the box until each part is worth reading with one system call.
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
      chunk.file->read(fd, offset, count * width, to);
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
    if (span <= std::min(kMaxScratchBytes, (count * width) + (runs * kBytesPerCall))) {
      scratch.resize(std::max<size_t>(scratch.size(), span));
      chunk.file->read(fd, offset, span, scratch.data());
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
  reject_if(shape.size() > kMaxDimensions, "it has {} dimensions, and at most {} are read", shape.size(),
            kMaxDimensions);
  // Empty dimensions count as 1, so that no product of some of the dimensions can overflow later.
  auto extent = static_cast<std::int64_t>(size_of(dtype));
  for (const std::int64_t dimension : shape) {
    reject_if(dimension < 0, "its shape has a negative dimension");
    reject_if(__builtin_mul_overflow(extent, std::max<std::int64_t>(dimension, 1), &extent),
              "the size of its shape overflows");
  }
  return numel_of(shape) == 0 ? 0 : extent;
}

StoredTensor whole_tensor(DType dtype, const Shape& shape, const SharedFile& file, std::int64_t offset) {
  return {dtype, shape, {Chunk{file, offset, {Shape(shape.size(), 0), shape}, row_major_strides(shape)}}};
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
  // The chunks are disjoint, so the sum of their sizes cannot overflow.
  std::int64_t covered = 0;
  for (const Box* box : boxes) {
    covered += numel_of(box->extent);
  }
  reject_if(covered != numel_of(tensor.shape), "its chunks cover only {} of its {} elements", covered,
            numel_of(tensor.shape));
}

StoredSource::StoredSource(const StoredTensor& tensor)
    : TensorSource(tensor.dtype, tensor.shape, Access::kFile,
                   tensor.chunks.size() == 1 ? tensor.chunks[0].strides : row_major_strides(tensor.shape)),
      tensor_(tensor) {}

std::shared_ptr<const base::Descriptor> StoredSource::descriptor_of(const InputFile& file) const {
  const std::scoped_lock lock(mutex_);
  if (const auto found = open_.find(&file); found != open_.end()) {
    return found->second;
  }
  if (open_.size() == kMaxDescriptors) {
    open_.clear();
  }
  return open_.emplace(&file, std::make_shared<base::Descriptor>(file.open())).first->second;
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
    const auto fd = descriptor_of(*chunk.file);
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
