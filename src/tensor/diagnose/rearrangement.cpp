#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "tensor/diagnose/patterns.hpp"
#include "tensor/strided.hpp"

namespace rankwise::tensor {
namespace {

/// For an index into the actual tensor, the index of the expected element that it holds.
using SourceIndex = std::function<std::int64_t(std::int64_t)>;

/// For each wrong block, the block of the expected tensor that it holds.
using Moves = std::map<std::int64_t, std::int64_t>;

constexpr size_t kSamplesChecked = 40;
constexpr std::int64_t kMaxBlocksSearched = 32;
/// A pattern is reported only if chance would produce it less than once in 2 to this power.
constexpr double kBitsNeeded = 20;

Elements subsample(const Elements& elements, size_t most) {
  Elements kept;
  const size_t count = std::min(most, elements.size());
  for (size_t i = 0; i < count; ++i) {
    kept.push_back(elements[count == 1 ? 0 : i * (elements.size() - 1) / (count - 1)]);
  }
  return kept;
}

/// The source index in a buffer of shape (..., rows, columns, inner) whose rows and columns were transposed in memory.
SourceIndex transposed_buffer(std::int64_t rows, std::int64_t columns, std::int64_t inner) {
  return [=](std::int64_t index) {
    const std::int64_t cell = index / inner % (rows * columns);
    return index + (((cell % rows * columns) + (cell / rows) - cell) * inner);
  };
}

std::string describe_moves(const Moves& moves, size_t dim, const Evidence& evidence, std::int64_t width) {
  const std::int64_t blocks = (evidence.shape[dim] + width - 1) / width;
  const char* noun = width == 1 ? "position" : "block";
  const auto [block, source] = *moves.begin();
  const auto step = [&](const auto& move) { return (move.first - move.second + blocks) % blocks; };
  const bool rotated = std::ssize(moves) == blocks &&
                       std::ranges::all_of(moves, [&](const auto& move) { return step(move) == step(*moves.begin()); });
  const bool repeated = std::ranges::all_of(moves, [&](const auto& move) { return !moves.contains(move.second); });
  std::string rest = moves.size() == 1 ? "" : fmt::format(", and {} more are out of place", moves.size() - 1);
  if (moves.size() == 2 && moves.contains(source) && moves.at(source) == block) {
    rest = ": the two are swapped";
  } else if (rotated) {
    const std::int64_t ahead = step(*moves.begin());
    rest = fmt::format(": all are rotated by {}", 2 * ahead > blocks ? ahead - blocks : ahead);
  } else if (repeated) {
    rest = moves.size() == 1 ? ", which so appears twice" : fmt::format(": {} are copies of others", moves.size());
  } else if (moves.size() == 2) {
    rest = ", and one more is out of place";
  }
  return fmt::format("{} {} of {} along dimension {} holds {}'s {} {}{}", noun, block, blocks, dim,
                     evidence.expected_name, noun, source, rest);
}

class RearrangementSearch {
 public:
  explicit RearrangementSearch(Evidence& evidence)
      : evidence_(evidence),
        shape_(evidence.shape),
        strides_(row_major_strides(shape_)),
        samples_(subsample(evidence.large, kSamplesChecked)) {}

  std::optional<Pattern> run() {
    std::optional<Pattern> pattern = transposed();
    // Blocks of masks, one-hot rows and the like equal one another by chance.
    if (count_distinct(evidence_.large, &Element::actual) < 4) {
      return pattern;
    }
    pattern = pattern ? pattern : gathered();
    for (size_t dim = 0; dim < shape_.size() && !pattern; ++dim) {
      pattern = shape_[dim] > 1 ? moved_along(dim) : std::nullopt;
    }
    return pattern;
  }

 private:
  /// The distance of `element` from the expected element at `source`, if rounding can account for it.
  std::optional<long double> error_from(const Element& element, std::int64_t source) {
    const std::optional<Value> value = evidence_.expected.at(source);
    if (!value) {
      return std::nullopt;
    }
    const Element moved{source, element.actual, *value};
    const long double scale = evidence_.scale_of(moved);
    const long double allowed = std::max(evidence_.noise * scale, std::min(0.02L * scale, error_of(element) / 8));
    const long double found = error_of(moved);
    return found <= (evidence_.unit > 0 ? allowed : 0) ? std::optional(found) : std::nullopt;
  }

  /// How unlikely it is, in bits, that all the samples equal their sources by chance. Nothing if one does not.
  std::optional<double> bits_of_evidence(const Elements& samples, const SourceIndex& source_of) {
    long double widest = 0;
    long double residual = 0;
    long double error = 0;
    for (const Element& element : samples) {
      const std::optional<long double> found = error_from(element, source_of(element.index));
      if (!found) {
        return std::nullopt;
      }
      widest = std::max(widest, *found);
      residual += *found;
      error += error_of(element);
    }
    if (residual > error / 8) {
      return std::nullopt;
    }
    const auto sampled = static_cast<double>(evidence_.uniform.size());
    const double exact = evidence_.mismatch.expected_digits > 11 ? 12 : 7;
    double bits = 0;
    for (const Element& element : samples) {
      const auto alike = std::ranges::count_if(evidence_.uniform, [&](const Element& other) {
        return std::abs(other.expected.real() - element.actual.real()) <= widest;
      });
      bits += alike <= 1 && widest == 0 ? exact : std::log2(sampled / std::max(1.0, static_cast<double>(alike)));
    }
    return bits;
  }

  bool holds_at(std::int64_t index, const SourceIndex& source_of) {
    const std::optional<Value> actual = evidence_.actual.at(index);
    const std::optional<Value> expected = evidence_.expected.at(index);
    return actual && expected &&
           (evidence_.expected.at(source_of(index)) == actual ||
            error_from({index, *actual, *expected}, source_of(index)));
  }

  /// Whether `source_of` explains the whole tensor, including the elements that are right.
  bool explains_all(const SourceIndex& source_of) {
    const bool complete = std::ssize(samples_) == evidence_.mismatch.wrong;
    return bits_of_evidence(samples_, source_of).value_or(0) >= (complete ? 14 : kBitsNeeded) &&
           holds_at(evidence_.mismatch.count - 1, source_of) &&
           holds_at(evidence_.mismatch.absolute.index, source_of) &&
           std::ranges::all_of(subsample(evidence_.uniform, kSamplesChecked), [&](const Element& element) {
             return error_from(element, source_of(element.index)).has_value();
           });
  }

  [[nodiscard]] Pattern make_pattern(report::Cause cause, const std::string& text) const {
    return {cause, text + evidence_.sample_note(samples_.size())};
  }

  [[nodiscard]] std::int64_t position(std::int64_t index, size_t dim) const {
    return index / strides_[dim] % shape_[dim];
  }

  std::optional<Pattern> transposed() {
    for (size_t second = shape_.size(); second-- > 1;) {
      for (size_t first = second; first-- > 0;) {
        if (shape_[first] == 1 || shape_[second] == 1) {
          continue;
        }
        const std::string how =
            shape_.size() == 2 ? "transposed" : fmt::format("with dimensions {} and {} transposed", first, second);
        const SourceIndex mirrored = [&](std::int64_t index) {
          return index + ((position(index, second) - position(index, first)) * (strides_[first] - strides_[second]));
        };
        if (shape_[first] == shape_[second]) {
          if (explains_all(mirrored)) {
            return make_pattern(report::Cause::kTranspose, fmt::format("{} is {} {}", actual_, expected_, how));
          }
        } else if (strides_[first] == shape_[second] * strides_[second]) {
          if (explains_all(transposed_buffer(shape_[first], shape_[second], strides_[second]))) {
            return make_pattern(report::Cause::kTranspose,
                                fmt::format("{} is {} {}, then reshaped to its old shape", actual_, expected_, how));
          }
          if (explains_all(transposed_buffer(shape_[second], shape_[first], strides_[second]))) {
            return make_pattern(report::Cause::kTranspose,
                                fmt::format("{} is {} {}, then reshaped to its old shape", expected_, actual_, how));
          }
        }
      }
    }
    return std::nullopt;
  }

  // An all-gather into one buffer joins shards along dimension 0, whichever dimension they were split along.
  std::optional<Pattern> gathered() {
    for (size_t dim = 1; dim < shape_.size(); ++dim) {
      const std::int64_t outer = evidence_.mismatch.count / strides_[dim - 1];
      for (const std::int64_t parts : {2, 3, 4, 8}) {
        if (outer > 1 && shape_[dim] % parts == 0 &&
            explains_all(transposed_buffer(outer, parts, strides_[dim - 1] / parts))) {
          return make_pattern(report::Cause::kPermutation,
                              fmt::format("{} holds {}'s {} shards of dimension {} one after another, "
                                          "as if they were joined along dimension 0",
                                          actual_, expected_, parts, dim));
        }
      }
    }
    return std::nullopt;
  }

  std::optional<Pattern> moved_along(size_t dim) {
    const std::int64_t size = shape_[dim];
    const std::vector<Interval> runs = runs_of(evidence_.mismatch.masks[dim]);
    std::set<std::int64_t, std::greater<>> widths;
    for (const std::int64_t parts : {2, 3, 4, 5, 6, 7, 8, 12, 16}) {
      if (size % parts == 0 || parts <= 4) {
        widths.insert((size + parts - 1) / parts);
      }
    }
    std::int64_t common = 0;
    for (const Interval& run : runs) {
      common = std::gcd(std::gcd(common, run.begin), run.end == size ? 0 : run.end);
    }
    widths.insert({std::max<std::int64_t>(common, 1), 1});
    for (const std::int64_t width : widths) {
      if (std::optional<Pattern> pattern = moved_blocks(dim, width, sources_for(runs, size, width))) {
        return pattern;
      }
    }
    for (const std::int64_t shift : {1, -1}) {
      if (explains_all([&](std::int64_t index) {
            const std::int64_t here = position(index, dim);
            return index + ((((here - shift + size) % size) - here) * strides_[dim]);
          })) {
        return make_pattern(report::Cause::kPermutation,
                            fmt::format("{} is {} rolled by {} along dimension {}", actual_, expected_, shift, dim));
      }
    }
    return std::nullopt;
  }

  /// The candidate source blocks: all if there are few, or else the wrong ones if those are few.
  static Shape sources_for(const std::vector<Interval>& runs, std::int64_t size, std::int64_t width) {
    const bool few = size <= kMaxBlocksSearched * width;
    Shape sources;
    for (const Interval& run : few ? std::vector<Interval>{{0, size}} : runs) {
      for (std::int64_t block = run.begin / width; block * width < run.end; ++block) {
        if (std::ssize(sources) == kMaxBlocksSearched) {
          return {};
        }
        sources.push_back(block);
      }
    }
    return sources;
  }

  std::optional<Pattern> moved_blocks(size_t dim, std::int64_t width, const Shape& sources) {
    if (sources.size() < 2) {
      return std::nullopt;
    }
    std::map<std::int64_t, Elements> by_block;
    for (const Element& element : evidence_.large) {
      by_block[position(element.index, dim) / width].push_back(element);
    }
    const auto length = [&](std::int64_t block) { return std::min(width, shape_[dim] - (block * width)); };
    Moves moves;
    std::set<std::int64_t> used;
    double bits = 0;
    size_t checked = 0;
    for (const auto& [block, elements] : by_block) {
      const Elements samples = subsample(elements, std::max<size_t>(4, kSamplesChecked / by_block.size()));
      // The wrong elements may be only a part of the block, so its two far corners are tried as well.
      const std::int64_t low = block * width * strides_[dim];
      const std::int64_t high =
          evidence_.mismatch.count - 1 - ((shape_[dim] - (block * width) - length(block)) * strides_[dim]);
      for (const std::int64_t source : sources) {
        const std::int64_t shift = (source - block) * width * strides_[dim];
        const SourceIndex source_of = [shift](std::int64_t index) { return index + shift; };
        const auto found =
            source != block && length(source) >= length(block) ? bits_of_evidence(samples, source_of) : std::nullopt;
        if (found && holds_at(low, source_of) && holds_at(high, source_of)) {
          moves[block] = source;
          used.insert(source);
          bits += *found - std::log2(static_cast<double>(sources.size() - 1));
          break;
        }
      }
      if (!moves.contains(block)) {
        return std::nullopt;
      }
      checked += samples.size();
    }
    // A single element equals some other too easily, so blocks of one element must form a permutation.
    const bool only_reordered = used.size() == moves.size() &&
                                std::ranges::all_of(used, [&](std::int64_t source) { return moves.contains(source); });
    if (bits < kBitsNeeded || (width * evidence_.mismatch.count == shape_[dim] && !only_reordered)) {
      return std::nullopt;
    }
    return Pattern{report::Cause::kPermutation,
                   describe_moves(moves, dim, evidence_, width) + evidence_.sample_note(checked)};
  }

  Evidence& evidence_;
  const std::string& actual_ = evidence_.actual_name;
  const std::string& expected_ = evidence_.expected_name;
  const Shape& shape_;
  Shape strides_;
  Elements samples_;
};

}  // namespace

std::optional<Pattern> find_rearrangement(Evidence& evidence) {
  return evidence.large.size() < 2 ? std::nullopt : RearrangementSearch(evidence).run();
}

}  // namespace rankwise::tensor
