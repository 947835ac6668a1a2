#include "compare/closeness.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <map>

#include "compare/block_judge.hpp"
#include "compare/pieces.hpp"
#include "compare/spread.hpp"
#include "tensor/error.hpp"
#include "tensor/strided.hpp"

// Tensors that are close are read once, by a screen that stops at the first wrong element. Otherwise they are read in
// full, and that one reading gives the verdict and every figure. A last reading only shows whether they have changed.
namespace rankwise {
namespace {

constexpr size_t kSamples = 256;

std::uint64_t scramble(std::uint64_t value) {
  for (int round = 0; round < 2; ++round) {
    value = (value ^ (value >> 31U)) * 0x9E3779B97F4A7C15U;
  }
  return value ^ (value >> 29U);
}

/// Checksums of the actual and the expected tensor.
struct Prints {
  std::atomic<std::uint64_t> actual{0};
  std::atomic<std::uint64_t> expected{0};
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
  void offer(DType dtype, const Piece& piece, std::int64_t offset, const Block& block, const std::uint8_t* wrong,
             std::int64_t wrong_count) {
    constexpr std::int64_t kStep = 5413;  // A prime above the capacity, so the walk visits each element once.
    const std::uint64_t luck = scramble(piece.index_of(offset) + 1);
    auto at = static_cast<std::int64_t>(luck % block.count);
    for (std::int64_t turn = 0; turn < wrong_count && wants({turn, luck}); ++turn) {
      do {
        at = (at + kStep) % block.count;
      } while (wrong[at] == 0);
      keep({turn, luck}, {piece.index_of(offset + at), load_exact(dtype, block.actual.data(), at),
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

void read_piece(DType dtype, const BlockJudge& judge, const Piece& piece, Notes& notes, Tally& total, Prints& prints) {
  const std::int64_t wrong_before = total.wrong;
  std::array<std::uint64_t, 2> sums{};
  Block block;
  for (std::int64_t offset = 0; offset < piece.count; offset += Block::kCapacity) {
    judge.fill(block, piece.actual, piece.expected, offset, piece.count);
    const std::int64_t index = piece.index_of(offset);
    sums[0] += print_of(judge, block.actual.data(), block.count, index);
    sums[1] += print_of(judge, block.expected.data(), block.count, index);
    std::uint8_t* wrong = &notes.wrong[offset];
    Tally tally = judge.tally(block, wrong);
    if (tally.wrong > 0) {
      tally.absolute.index = piece.index_of(offset + tally.absolute.index);
      tally.relative.index = piece.index_of(offset + tally.relative.index);
      notes.sampler.offer(dtype, piece, offset, block, wrong, tally.wrong);
      if (index < notes.first) {
        notes.first =
            std::min(notes.first, piece.index_of(offset + (std::find(wrong, wrong + block.count, 1) - wrong)));
      }
    }
    add(tally, total);
  }
  prints.actual += sums[0];
  prints.expected += sums[1];
  if (total.wrong > wrong_before) {
    mark_wrong(piece.box, notes.wrong.data(), notes.spread);
  }
}

/// The relative error of the arithmetic in which an element is held against its tolerance.
double roundoff_of(DType dtype, const Tolerance& tolerance) {
  if (unit_roundoff(dtype) == 0) {
    return unit_roundoff(tolerance.integer_arithmetic.value_or(DType::kF64));
  }
  return unit_roundoff(size_of(dtype) == 1 ? DType::kF32 : dtype);
}

Mismatch read_in_full(const Pieces& pieces, const TensorSource& expected, const BlockJudge& judge,
                      const Tolerance& tolerance, Prints& prints) {
  const DType dtype = expected.dtype();
  std::vector<Tally> tallies(pieces.groups());
  std::vector<Notes> notes(pieces.threads(), {.wrong = std::vector<std::uint8_t>(pieces.largest()),
                                              .spread = empty_spread(expected.shape())});
  pieces.visit([&](size_t thread, const Piece& piece) {
    read_piece(dtype, judge, piece, notes[thread], tallies[piece.group], prints);
    return true;
  });
  Tally total;
  for (const Tally& tally : tallies) {
    add(tally, total);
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
  const double allowance = 1 + ((is_complex(dtype) ? 6 : 3) * roundoff_of(dtype, tolerance));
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
          .passing_atol = total.needed_atol * allowance,
          .passing_rtol = total.needed_rtol * allowance,
          .actual_digits = total.actual_digits,
          .expected_digits = total.expected_digits,
          .spread = std::move(all.spread),
          .samples = all.sampler.by_index()};
}

void read_again(const Pieces& pieces, size_t width, const BlockJudge& judge, Prints& prints) {
  pieces.visit([&](size_t /*thread*/, const Piece& piece) {
    std::array<std::uint64_t, 2> sums{};
    for (std::int64_t offset = 0; offset < piece.count; offset += Block::kCapacity) {
      const std::int64_t count = std::min(piece.count - offset, Block::kCapacity);
      const std::int64_t index = piece.index_of(offset);
      sums[0] += print_of(judge, piece.actual + (offset * width), count, index);
      sums[1] += print_of(judge, piece.expected + (offset * width), count, index);
    }
    prints.actual += sums[0];
    prints.expected += sums[1];
    return true;
  });
}

void require_comparable(const TensorSource& actual, const TensorSource& expected, const Tolerance& tolerance) {
  if (actual.dtype() != expected.dtype() || actual.shape() != expected.shape()) {
    throw Error(fmt::format("cannot compare {} [{}] with {} [{}] element by element", name_of(actual.dtype()),
                            fmt::join(actual.shape(), ", "), name_of(expected.dtype()),
                            fmt::join(expected.shape(), ", ")));
  }
  if (!(tolerance.rtol >= 0 && tolerance.atol >= 0)) {
    throw Error(fmt::format("rtol and atol must be at least zero, got {} and {}", tolerance.rtol, tolerance.atol));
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
  const Pieces pieces(actual, expected);
  const std::array glances{glance(actual, judge), glance(expected, judge)};
  const bool passed = pieces.visit([&](size_t /*thread*/, const Piece& piece) {
    return judge.all_close(piece.actual, piece.expected, piece.count);
  });
  if (!passed || inquiry.suspicious) {
    Prints first;
    Prints second;
    result = read_in_full(pieces, expected, judge, tolerance, first);
    if (result.wrong > 0 && inquiry.examine) {
      inquiry.examine(result);
    }
    read_again(pieces, size_of(expected.dtype()), judge, second);
    result.actual_changed = first.actual != second.actual;
    result.expected_changed = first.expected != second.expected;
  }
  result.actual_changed |= glances[0] != glance(actual, judge);
  result.expected_changed |= glances[1] != glance(expected, judge);
  result.changed = result.actual_changed || result.expected_changed || passed != (result.wrong == 0);
  return result;
}

}  // namespace rankwise
