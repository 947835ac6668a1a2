#include "tensor/compare/spread.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

namespace rankwise::tensor {
namespace {

constexpr std::int64_t kMostFlags = 65536;

std::uint8_t any_of(const std::uint8_t* flags, std::int64_t count) {
  std::uint8_t any = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    any |= flags[i];
  }
  return any;
}

void include(const std::uint8_t* __restrict part, std::int64_t count, std::uint8_t* __restrict whole) {
  for (std::int64_t i = 0; i < count; ++i) {
    whole[i] |= part[i];
  }
}

void mark_line(const std::uint8_t* line, std::int64_t origin, std::int64_t count, Spread& spread) {
  const auto position = [&](const void* flag) { return origin + (static_cast<const std::uint8_t*>(flag) - line); };
  spread.first = std::min(spread.first, position(std::memchr(line, 1, count)));
  spread.last = std::max(spread.last, position(::memrchr(line, 1, count)));
  if (spread.grain == 1) {
    include(line, count, &spread.flags[origin]);
    return;
  }
  for (std::int64_t i = 0; i < count;) {
    const std::int64_t flag = (origin + i) / spread.grain;
    const std::int64_t end = std::min(((flag + 1) * spread.grain) - origin, count);
    spread.flags[flag] |= any_of(line + i, end - i);
    i = end;
  }
}

}  // namespace

std::vector<Spread> empty_spread(const Shape& shape) {
  std::vector<Spread> spread;
  for (const std::int64_t size : shape) {
    const auto grain = static_cast<std::int64_t>(std::bit_ceil(std::uint64_t((size + kMostFlags - 1) / kMostFlags)));
    spread.push_back({size, -1, grain, std::vector<std::uint8_t>((size + grain - 1) / grain)});
  }
  return spread;
}

// Each dimension in turn is folded away, onto its first slab.
void mark_wrong(const Box& box, std::uint8_t* wrong, std::vector<Spread>& spread) {
  std::vector<std::uint8_t> line;
  std::int64_t slab = numel_of(box.extent);
  for (size_t dim = 0; dim < spread.size(); ++dim) {
    const std::int64_t count = box.extent[dim];
    slab /= count;
    if (slab == 1) {
      mark_line(wrong, box.origin[dim], count, spread[dim]);
      wrong[0] = 1;
      continue;
    }
    line.resize(count);
    for (std::int64_t i = 0; i < count; ++i) {
      line[i] = any_of(wrong + (i * slab), slab);
      if (i > 0 && line[i] != 0) {
        include(wrong + (i * slab), slab, wrong);
      }
    }
    mark_line(line.data(), box.origin[dim], count, spread[dim]);
  }
}

void merge_spread(const std::vector<Spread>& part, std::vector<Spread>& whole) {
  for (size_t dim = 0; dim < part.size(); ++dim) {
    whole[dim].first = std::min(whole[dim].first, part[dim].first);
    whole[dim].last = std::max(whole[dim].last, part[dim].last);
    include(part[dim].flags.data(), std::ssize(part[dim].flags), whole[dim].flags.data());
  }
}

}  // namespace rankwise::tensor
