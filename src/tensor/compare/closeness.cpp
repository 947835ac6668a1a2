#include "tensor/compare/closeness.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <span>

#include "base/error.hpp"
#include "tensor/compare/block_judge.hpp"
#include "tensor/compare/spread.hpp"
#include "tensor/compare/tiling.hpp"
#include "tensor/strided.hpp"

// Tensors that are close are read once, by a screen that stops at the first wrong element. Otherwise they are read in
// full, and that one reading gives the verdict and every figure. A last reading only shows whether they have changed.
namespace rankwise::tensor {
namespace {

constexpr size_t kSamples = 256;
constexpr std::int64_t kReadTwice = 1 << 22;  // Up to this many elements, the last reading covers all.

std::uint64_t scramble(std::uint64_t value) {
  for (int round = 0; round < 2; ++round) {
    value = (value ^ (value >> 31U)) * 0x9E3779B97F4A7C15U;
  }
  return value ^ (value >> 29U);
}

/// What one reading saw of a group of tiles.
struct Reading {
  Tally tally;
  std::array<std::uint64_t, 2> prints{};  ///< Checksums of the actual and the expected tensor.
};

std::uint64_t print_of(const BlockJudge& judge, const std::byte* data, std::int64_t count, std::int64_t index) {
  return scramble(judge.checksum(data, count) + static_cast<std::uint64_t>(index));
}

/// A checksum of a few elements from all over a large tensor: enough to notice most writers at no cost.
std::uint64_t glance(const TensorSource& source, const BlockJudge& judge) {
  const std::int64_t count = numel_of(source.shape());
  if (count < (1 << 20) || source.access() == TensorSource::Access::kFile) {
    return 0;
  }
  const std::int64_t places = source.access() == TensorSource::Access::kCallerOnly ? 4 : 64;
  Box box{.extent = Shape(source.shape().size(), 1)};
  alignas(16) std::array<std::byte, 16> buffer{};
  std::uint64_t print = 0;
  for (std::int64_t i = 0; i < places; ++i) {
    const std::int64_t index = (count / places * i) + static_cast<std::int64_t>(scramble(i) % (count / places));
    box.origin = unravel(index, source.shape());
    print += print_of(judge, source.read(box, buffer.data()), 1, index);
  }
  return print;
}

void add(const Sums& part, Sums& whole) {
  whole.count += part.count;
  whole.error += part.error;
  whole.error2 += part.error2;
  whole.expected2 += part.expected2;
  whole.drift += part.drift;
}

void keep_greater(const Greatest& part, Greatest& whole) {
  if (exceeds(part.value, whole.value) || (!exceeds(whole.value, part.value) && part.index < whole.index)) {
    whole = part;
  }
}

void add(const Tally& part, Tally& whole) {
  add(part.all, whole.all);
  whole.actual_digits = std::max(whole.actual_digits, part.actual_digits);
  whole.expected_digits = std::max(whole.expected_digits, part.expected_digits);
  if (part.wrong == 0) {
    return;
  }
  whole.wrong += part.wrong;
  keep_greater(part.absolute, whole.absolute);
  keep_greater(part.relative, whole.relative);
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

/// The wrong elements with the least keys. A key begins with the element's turn in its block, so every block gives
/// one before any gives two, and the choice does not depend on the order of reading.
class Sampler {
 public:
  void offer(DType dtype, const Tile& tile, std::int64_t offset, const Block& block, const std::uint8_t* wrong,
             std::int64_t wrong_count) {
    constexpr std::int64_t kStep = 5413;  // A prime above the capacity, so the walk visits each element once.
    const std::uint64_t luck = scramble(tile.index_of(offset) + 1);
    auto at = static_cast<std::int64_t>(luck % block.count);
    for (std::int64_t turn = 0; turn < wrong_count && wants({turn, luck}); ++turn) {
      do {
        at = (at + kStep) % block.count;
      } while (wrong[at] == 0);
      keep({turn, luck}, {tile.index_of(offset + at), load_exact(dtype, block.actual.data(), at),
                          load_exact(dtype, block.expected.data(), at)});
    }
  }

  void merge(const Sampler& other) {
    for (const auto& [key, element] : other.kept_) {
      keep(key, element);
    }
  }

  [[nodiscard]] std::vector<Element> by_index() const {
    std::vector<Element> elements;
    elements.reserve(kept_.size());
    for (const auto& [key, element] : kept_) {
      elements.push_back(element);
    }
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

/// What one thread has found that needs no fixed order.
struct Notes {
  std::vector<std::uint8_t> wrong;
  std::vector<Spread> spread;
  Sampler sampler;
  std::int64_t first = std::numeric_limits<std::int64_t>::max();
};

void read_tile(DType dtype, const BlockJudge& judge, const Tile& tile, Notes& notes, Reading& reading) {
  auto [total, prints] = reading;
  const std::int64_t wrong_before = total.wrong;
  Block block;
  for (std::int64_t offset = 0; offset < tile.count; offset += Block::kCapacity) {
    judge.fill(block, tile.actual, tile.expected, offset, tile.count);
    const std::int64_t index = tile.index_of(offset);
    prints[0] += print_of(judge, block.actual.data(), block.count, index);
    prints[1] += print_of(judge, block.expected.data(), block.count, index);
    std::uint8_t* wrong = &notes.wrong[offset];
    Tally tally = judge.tally(block, wrong, total, index);
    if (tally.wrong > 0) {
      tally.absolute.index = tile.index_of(offset + tally.absolute.index);
      tally.relative.index = tile.index_of(offset + tally.relative.index);
      notes.sampler.offer(dtype, tile, offset, block, wrong, tally.wrong);
      if (index < notes.first) {
        notes.first = std::min(notes.first, tile.index_of(offset + (std::find(wrong, wrong + block.count, 1) - wrong)));
      }
    }
    add(tally, total);
  }
  reading = {total, prints};
  if (total.wrong > wrong_before) {
    mark_wrong(tile.box, notes.wrong.data(), notes.spread);
  }
}

Mismatch read_in_full(const Tiling& tiling, const TensorSource& expected, const BlockJudge& judge,
                      std::vector<Reading>& readings) {
  const DType dtype = expected.dtype();
  std::vector<Notes> notes(tiling.threads(), {.wrong = std::vector<std::uint8_t>(tiling.largest()),
                                              .spread = empty_spread(expected.shape())});
  tiling.visit([&](size_t thread, const Tile& tile) {
    read_tile(dtype, judge, tile, notes[thread], readings[tile.group]);
    return true;
  });
  Tally total;
  for (const Reading& reading : readings) {
    add(reading.tally, total);
  }
  if (total.wrong == 0) {
    return {.count = numel_of(expected.shape())};
  }
  Notes& all = notes.front();
  for (size_t i = 1; i < notes.size(); ++i) {
    merge_spread(notes[i].spread, all.spread);
    all.sampler.merge(notes[i].sampler);
    all.first = std::min(all.first, notes[i].first);
  }
  const auto [passing_atol, passing_rtol] = judge.passing_tolerances(total);
  return {.count = numel_of(expected.shape()),
          .wrong = total.wrong,
          .first = all.first,
          .absolute = total.absolute,
          .relative = total.relative,
          .all = total.all,
          .of_wrong = total.of_wrong,
          .actual_zero = total.actual_zero,
          .expected_zero = total.expected_zero,
          .actual_nan = total.actual_nan,
          .expected_nan = total.expected_nan,
          .both_nan = total.both_nan,
          .infinite = total.infinite,
          .passing_atol = passing_atol,
          .passing_rtol = passing_rtol,
          .actual_digits = total.actual_digits,
          .expected_digits = total.expected_digits,
          .spread = std::move(all.spread),
          .samples = all.sampler.by_index()};
}

// A writer that is still at work shows in or beside the wrong elements, so of a large tensor only those are read.
void read_again(const Tiling& tiling, size_t width, const BlockJudge& judge, std::vector<Reading>& readings, bool whole,
                Mismatch& result) {
  const auto is_suspect = [&](size_t group) {
    const auto near =
        std::span(readings).first(std::min(group + 2, readings.size())).subspan(group > 0 ? group - 1 : 0);
    return whole || std::ranges::any_of(near, [](const Reading& reading) { return reading.tally.wrong > 0; });
  };
  tiling.visit(
      [&](size_t /*thread*/, const Tile& tile) {
        std::array<std::uint64_t, 2> prints = readings[tile.group].prints;
        for (std::int64_t offset = 0; offset < tile.count; offset += Block::kCapacity) {
          const std::int64_t count = std::min(tile.count - offset, Block::kCapacity);
          prints[0] -= print_of(judge, tile.actual + (offset * width), count, tile.index_of(offset));
          prints[1] -= print_of(judge, tile.expected + (offset * width), count, tile.index_of(offset));
        }
        readings[tile.group].prints = prints;
        return true;
      },
      is_suspect);
  for (size_t group = 0; group < readings.size(); ++group) {
    result.actual_changed |= is_suspect(group) && readings[group].prints[0] != 0;
    result.expected_changed |= is_suspect(group) && readings[group].prints[1] != 0;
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
                       const Inquiry& inquiry) {
  require_comparable(actual, expected, tolerance);
  Mismatch result{.count = numel_of(expected.shape())};
  if (result.count == 0) {
    return result;
  }
  const BlockJudge judge(expected.dtype(), tolerance);
  const Tiling tiling(actual, expected);
  const std::array glances{glance(actual, judge), glance(expected, judge)};
  const bool passed = tiling.visit(
      [&](size_t /*thread*/, const Tile& tile) { return judge.all_close(tile.actual, tile.expected, tile.count); });
  if (!passed || inquiry.suspicious) {
    std::vector<Reading> readings(tiling.groups());
    result = read_in_full(tiling, expected, judge, readings);
    if (result.wrong > 0 && inquiry.examine) {
      inquiry.examine(result);
    }
    read_again(tiling, size_of(expected.dtype()), judge, readings, inquiry.suspicious || result.count <= kReadTwice,
               result);
  }
  result.actual_changed |= glances[0] != glance(actual, judge);
  result.expected_changed |= glances[1] != glance(expected, judge);
  result.changed = result.actual_changed || result.expected_changed || passed != (result.wrong == 0);
  return result;
}

}  // namespace rankwise::tensor
