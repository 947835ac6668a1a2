#include "tensor/compare/closeness.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <span>

#include "base/error.hpp"
#include "tensor/compare/axis_mask.hpp"
#include "tensor/compare/block_comparer.hpp"
#include "tensor/compare/tiling.hpp"
#include "tensor/strided.hpp"

// A comparison makes up to three passes. The first stops at the first wrong element, so close tensors are read once.
// The second gives the verdict and all statistics. The third compares checksums with the second, to detect a concurrent
// write.
namespace rankwise::tensor {
namespace {

constexpr size_t kSamples = 256;
constexpr std::int64_t kMaxRereadElements = 1 << 22;  // Up to this many elements, the third pass covers them all.

std::uint64_t mix_bits(std::uint64_t value) {
  for (int iteration = 0; iteration < 2; ++iteration) {
    value = (value ^ (value >> 31U)) * 0x9E3779B97F4A7C15U;
  }
  return value ^ (value >> 29U);
}

/// The second pass's result for one group of tiles.
struct GroupResult {
  ErrorStats stats;
  std::array<std::uint64_t, 2> checksums{};  ///< Of the actual tensor, then the expected one.
};

std::uint64_t indexed_checksum(const BlockComparer& comparer, const std::byte* data, std::int64_t count,
                               std::int64_t index) {
  return mix_bits(comparer.checksum(data, count) + static_cast<std::uint64_t>(index));
}

/// A checksum of a few elements from all over a large tensor, which detects most concurrent writes at almost no cost.
std::uint64_t sampled_checksum(const TensorSource& source, const BlockComparer& comparer) {
  const std::int64_t count = numel_of(source.shape());
  if (count < (1 << 20) || source.access() == TensorSource::Access::kFile) {
    return 0;
  }
  const std::int64_t positions = source.access() == TensorSource::Access::kCallerOnly ? 4 : 64;
  Box box{.extent = Shape(source.shape().size(), 1)};
  alignas(16) std::array<std::byte, 16> buffer{};
  std::uint64_t sum = 0;
  for (std::int64_t i = 0; i < positions; ++i) {
    const std::int64_t index = (count / positions * i) + static_cast<std::int64_t>(mix_bits(i) % (count / positions));
    box.origin = unravel(index, source.shape());
    sum += indexed_checksum(comparer, source.read(box, buffer.data()), 1, index);
  }
  return sum;
}

void add(const Sums& part, Sums& whole) {
  whole.count += part.count;
  whole.error += part.error;
  whole.error2 += part.error2;
  whole.expected2 += part.expected2;
  whole.drift += part.drift;
}

void keep_max(const MaxDifference& part, MaxDifference& whole) {
  if (exceeds(part.value, whole.value) || (!exceeds(whole.value, part.value) && part.index < whole.index)) {
    whole = part;
  }
}

void add(const ErrorStats& part, ErrorStats& whole) {
  add(part.all, whole.all);
  whole.actual_digits = std::max(whole.actual_digits, part.actual_digits);
  whole.expected_digits = std::max(whole.expected_digits, part.expected_digits);
  if (part.wrong == 0) {
    return;
  }
  whole.wrong += part.wrong;
  keep_max(part.absolute, whole.absolute);
  keep_max(part.relative, whole.relative);
  add(part.of_wrong, whole.of_wrong);
  whole.actual_zero += part.actual_zero;
  whole.expected_zero += part.expected_zero;
  whole.actual_nan += part.actual_nan;
  whole.expected_nan += part.expected_nan;
  whole.both_nan += part.both_nan;
  whole.infinite += part.infinite;
  whole.needed_atol = std::max(whole.needed_atol, part.needed_atol);
  whole.needed_rtol = std::max(whole.needed_rtol, part.needed_rtol);
}

/// Samples the wrong elements that have the smallest keys. A key is the element's ordinal within its block, then the
/// block's hash. So every block gives one sample before any gives two, whatever the order in which blocks are read.
class Sampler {
 public:
  void offer(DType dtype, const Tile& tile, std::int64_t offset, const Block& block, const std::uint8_t* wrong,
             std::int64_t wrong_count) {
    constexpr std::int64_t kStep = 5413;  // A prime above the capacity, so the walk visits each element once.
    const std::uint64_t hash = mix_bits(tile.index_of(offset) + 1);
    auto at = static_cast<std::int64_t>(hash % block.count);
    for (std::int64_t ordinal = 0; ordinal < wrong_count && wants({ordinal, hash}); ++ordinal) {
      do {
        at = (at + kStep) % block.count;
      } while (wrong[at] == 0);
      keep({ordinal, hash}, {tile.index_of(offset + at), load_exact(dtype, block.actual.data(), at),
                             load_exact(dtype, block.expected.data(), at)});
    }
  }

  void merge(const Sampler& other) {
    for (const auto& [key, element] : other.kept_) {
      keep(key, element);
    }
  }

  [[nodiscard]] std::vector<Element> by_index() const {
    std::vector<Element> elements(kept_.size());
    std::ranges::transform(kept_, elements.begin(), [](const auto& entry) { return entry.second; });
    std::ranges::sort(elements, {}, &Element::index);
    return elements;
  }

 private:
  using Key = std::pair<std::int64_t, std::uint64_t>;

  [[nodiscard]] bool wants(const Key& key) const { return kept_.size() < kSamples || key < kept_.rbegin()->first; }

  void keep(const Key& key, const Element& element) {
    kept_.emplace(key, element);
    if (kept_.size() > kSamples) {
      kept_.erase(std::prev(kept_.end()));
    }
  }

  std::map<Key, Element> kept_;
};

/// One thread's results that can be merged in any order.
struct ThreadResult {
  std::vector<std::uint8_t> wrong;
  std::vector<AxisMask> masks;
  Sampler sampler;
  std::int64_t first = std::numeric_limits<std::int64_t>::max();
};

void measure_tile(DType dtype, const BlockComparer& comparer, const Tile& tile, ThreadResult& thread,
                  GroupResult& result) {
  auto [total, checksums] = result;
  const std::int64_t wrong_before = total.wrong;
  Block block;
  for (std::int64_t offset = 0; offset < tile.count; offset += Block::kCapacity) {
    comparer.fill(block, tile.actual, tile.expected, offset, tile.count);
    const std::int64_t index = tile.index_of(offset);
    checksums[0] += indexed_checksum(comparer, block.actual.data(), block.count, index);
    checksums[1] += indexed_checksum(comparer, block.expected.data(), block.count, index);
    std::uint8_t* wrong = &thread.wrong[offset];
    ErrorStats stats = comparer.stats(block, wrong, total, index);
    if (stats.wrong > 0) {
      stats.absolute.index = tile.index_of(offset + stats.absolute.index);
      stats.relative.index = tile.index_of(offset + stats.relative.index);
      thread.sampler.offer(dtype, tile, offset, block, wrong, stats.wrong);
      if (index < thread.first) {
        thread.first =
            std::min(thread.first, tile.index_of(offset + (std::find(wrong, wrong + block.count, 1) - wrong)));
      }
    }
    add(stats, total);
  }
  result = {total, checksums};
  if (total.wrong > wrong_before) {
    mark_wrong(tile.box, thread.wrong.data(), thread.masks);
  }
}

Mismatch measure_all(const Tiling& tiling, const TensorSource& expected, const BlockComparer& comparer,
                     std::vector<GroupResult>& groups) {
  const DType dtype = expected.dtype();
  std::vector<ThreadResult> per_thread(
      tiling.threads(),
      {.wrong = std::vector<std::uint8_t>(tiling.max_tile_elements()), .masks = empty_masks(expected.shape())});
  tiling.visit([&](size_t thread, const Tile& tile) {
    measure_tile(dtype, comparer, tile, per_thread[thread], groups[tile.group]);
    return true;
  });
  ErrorStats total;
  for (const GroupResult& group : groups) {
    add(group.stats, total);
  }
  Mismatch result;
  result.count = numel_of(expected.shape());
  if (total.wrong == 0) {
    return result;
  }
  ThreadResult& all = per_thread.front();
  for (size_t i = 1; i < per_thread.size(); ++i) {
    merge_masks(per_thread[i].masks, all.masks);
    all.sampler.merge(per_thread[i].sampler);
    all.first = std::min(all.first, per_thread[i].first);
  }
  static_cast<ErrorStats&>(result) = total;
  result.first = all.first;
  std::tie(result.passing_atol, result.passing_rtol) = comparer.passing_tolerances(total);
  result.masks = std::move(all.masks);
  result.samples = all.sampler.by_index();
  return result;
}

// A concurrent write shows in or beside the wrong elements, so unless `whole` only those groups are read again.
void detect_changes(const Tiling& tiling, size_t width, const BlockComparer& comparer, std::vector<GroupResult>& groups,
                    bool whole, Mismatch& result) {
  const auto is_reread = [&](size_t group) {
    const auto near = std::span(groups).first(std::min(group + 2, groups.size())).subspan(group > 0 ? group - 1 : 0);
    return whole || std::ranges::any_of(near, [](const GroupResult& neighbour) { return neighbour.stats.wrong > 0; });
  };
  tiling.visit(
      [&](size_t /*thread*/, const Tile& tile) {
        std::array<std::uint64_t, 2> checksums = groups[tile.group].checksums;
        for (std::int64_t offset = 0; offset < tile.count; offset += Block::kCapacity) {
          const std::int64_t count = std::min(tile.count - offset, Block::kCapacity);
          checksums[0] -= indexed_checksum(comparer, tile.actual + (offset * width), count, tile.index_of(offset));
          checksums[1] -= indexed_checksum(comparer, tile.expected + (offset * width), count, tile.index_of(offset));
        }
        groups[tile.group].checksums = checksums;
        return true;
      },
      is_reread);
  for (size_t group = 0; group < groups.size(); ++group) {
    result.actual_changed |= is_reread(group) && groups[group].checksums[0] != 0;
    result.expected_changed |= is_reread(group) && groups[group].checksums[1] != 0;
  }
}

void require_comparable(const TensorSource& actual, const TensorSource& expected, const Tolerance& tolerance) {
  if (actual.dtype() != expected.dtype() || actual.shape() != expected.shape()) {
    throw base::Error(fmt::format("cannot compare {} [{}] with {} [{}] element by element", name_of(actual.dtype()),
                                  fmt::join(actual.shape(), ", "), name_of(expected.dtype()),
                                  fmt::join(expected.shape(), ", ")));
  }
  if (!(tolerance.rtol >= 0 && tolerance.atol >= 0)) {
    throw base::Error(
        fmt::format("rtol and atol must be at least zero, got {} and {}", tolerance.rtol, tolerance.atol));
  }
}

}  // namespace

Tolerance default_tolerance(DType dtype) {
  switch (part_of(dtype)) {
    case DType::kF64:
      return {.rtol = 1e-7, .atol = 1e-7};
    case DType::kF32:
      return {.rtol = 1.3e-6, .atol = 1e-5};
    case DType::kF16:
      return {.rtol = 1e-3, .atol = 1e-5};
    case DType::kBF16:
      return {.rtol = 1.6e-2, .atol = 1e-5};
    default:
      return {};
  }
}

Mismatch find_mismatch(const TensorSource& actual, const TensorSource& expected, const Tolerance& tolerance,
                       const MismatchOptions& options) {
  require_comparable(actual, expected, tolerance);
  Mismatch result;
  result.count = numel_of(expected.shape());
  if (result.count == 0) {
    return result;
  }
  const BlockComparer comparer(expected.dtype(), tolerance);
  const Tiling tiling(actual, expected);
  const std::array checksums_before{sampled_checksum(actual, comparer), sampled_checksum(expected, comparer)};
  const bool passed = tiling.visit(
      [&](size_t /*thread*/, const Tile& tile) { return comparer.all_close(tile.actual, tile.expected, tile.count); });
  if (!passed || options.always_reread) {
    std::vector<GroupResult> groups(tiling.groups());
    result = measure_all(tiling, expected, comparer, groups);
    if (result.wrong > 0 && options.on_mismatch) {
      options.on_mismatch(result);
    }
    detect_changes(tiling, size_of(expected.dtype()), comparer, groups,
                   options.always_reread || result.count <= kMaxRereadElements, result);
  }
  result.actual_changed |= checksums_before[0] != sampled_checksum(actual, comparer);
  result.expected_changed |= checksums_before[1] != sampled_checksum(expected, comparer);
  result.changed = result.actual_changed || result.expected_changed || passed != (result.wrong == 0);
  return result;
}

}  // namespace rankwise::tensor
