#include "tensor/compare/axis_mask.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

namespace rankwise::tensor {
namespace {

constexpr std::int64_t kMaxFlags = 65536;

std::uint8_t any_of(const std::uint8_t* flags, std::int64_t count) {
  std::uint8_t any = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    any |= flags[i];
  }
  return any;
}

void or_into(const std::uint8_t* __restrict part, std::int64_t count, std::uint8_t* __restrict whole) {
  for (std::int64_t i = 0; i < count; ++i) {
    whole[i] |= part[i];
  }
}

void mark_line(const std::uint8_t* line, std::int64_t origin, std::int64_t count, AxisMask& mask) {
  const auto position = [&](const void* flag) { return origin + (static_cast<const std::uint8_t*>(flag) - line); };
  mask.first = std::min(mask.first, position(std::memchr(line, 1, count)));
  mask.last = std::max(mask.last, position(::memrchr(line, 1, count)));
  if (mask.granularity == 1) {
    or_into(line, count, &mask.flags[origin]);
    return;
  }
  for (std::int64_t i = 0; i < count;) {
    const std::int64_t flag = (origin + i) / mask.granularity;
    const std::int64_t end = std::min(((flag + 1) * mask.granularity) - origin, count);
    mask.flags[flag] |= any_of(line + i, end - i);
    i = end;
  }
}

}  // namespace

std::vector<AxisMask> empty_masks(const Shape& shape) {
  std::vector<AxisMask> masks;
  for (const std::int64_t size : shape) {
    const auto granularity =
        static_cast<std::int64_t>(std::bit_ceil(std::uint64_t((size + kMaxFlags - 1) / kMaxFlags)));
    masks.push_back({size, -1, granularity, std::vector<std::uint8_t>((size + granularity - 1) / granularity)});
  }
  return masks;
}

// After a dimension has been marked, its slabs are ORed into the first, which removes that dimension.
void mark_wrong(const Box& box, std::uint8_t* wrong, std::vector<AxisMask>& masks) {
  std::vector<std::uint8_t> line;
  std::int64_t slab = numel_of(box.extent);
  for (size_t dim = 0; dim < masks.size(); ++dim) {
    const std::int64_t count = box.extent[dim];
    slab /= count;
    if (slab == 1) {
      mark_line(wrong, box.origin[dim], count, masks[dim]);
      wrong[0] = 1;
      continue;
    }
    line.resize(count);
    for (std::int64_t i = 0; i < count; ++i) {
      line[i] = any_of(wrong + (i * slab), slab);
      if (i > 0 && line[i] != 0) {
        or_into(wrong + (i * slab), slab, wrong);
      }
    }
    mark_line(line.data(), box.origin[dim], count, masks[dim]);
  }
}

void merge_masks(const std::vector<AxisMask>& part, std::vector<AxisMask>& whole) {
  for (size_t dim = 0; dim < part.size(); ++dim) {
    whole[dim].first = std::min(whole[dim].first, part[dim].first);
    whole[dim].last = std::max(whole[dim].last, part[dim].last);
    or_into(part[dim].flags.data(), std::ssize(part[dim].flags), whole[dim].flags.data());
  }
}

}  // namespace rankwise::tensor
