#include "tensor/sketch/sketch_distance.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

namespace rankwise::tensor {
namespace {

constexpr std::int64_t kNoLine = -1;
constexpr std::int64_t kSeveralLines = -2;
/// Sums that are added in float32 differ by less than this if their elements are equal.
constexpr double kEqualSums = 1e-4;
constexpr double kLeastShare = 1e-6;

/// The line of the expected tensor that a line of the actual one lies in, and how many of its elements do.
struct LineMatch {
  std::int64_t line = kNoLine;
  std::int64_t elements = 0;

  void add(std::int64_t other, std::int64_t count, bool has_same_keys) {
    line = has_same_keys && (line == kNoLine || line == other) ? other : kSeveralLines;
    elements += count;
  }
};

// Cuts the spans at the ends of both tensors' rows. Most rows are cut alike, so each distinct cut is looked at once.
ByAxis<std::vector<LineMatch>> match_lines(const SketchFrame& actual, const SketchFrame& expected,
                                           std::span<const Span> spans) {
  struct Cut {
    bool has_same_columns = false;
    bool has_same_rows = true;
    std::int64_t rows = 0;
  };
  const std::int64_t width = actual.lines(Axis::kColumns);
  const std::int64_t expected_width = expected.lines(Axis::kColumns);
  ByAxis<std::vector<LineMatch>> matches{std::vector<LineMatch>(actual.lines(Axis::kRows)),
                                         std::vector<LineMatch>(width)};
  std::map<std::tuple<std::int64_t, std::int64_t, std::int64_t>, Cut> cuts;
  for (const Span& span : spans) {
    for (std::int64_t done = 0, count = 0; done < span.count; done += count) {
      const auto [row, column] = std::div(span.actual + done + actual.first_column, width);
      const auto [other_row, other_column] = std::div(span.expected + done + expected.first_column, expected_width);
      count = std::min({span.count - done, width - column, expected_width - other_column});
      const auto [place, is_new] = cuts.try_emplace({column, other_column, count});
      Cut& cut = place->second;
      if (const auto begin = actual.indices.columns.begin() + column; is_new) {
        cut.has_same_columns = std::equal(begin, begin + count, expected.indices.columns.begin() + other_column);
      }
      cut.has_same_rows &= actual.indices.rows[row] == expected.indices.rows[other_row];
      ++cut.rows;
      matches.rows[row].add(other_row, count, cut.has_same_columns);
    }
  }
  for (const auto& [place, cut] : cuts) {
    const auto [column, other_column, count] = place;
    for (std::int64_t i = 0; i < count; ++i) {
      matches.columns[column + i].add(other_column + i, cut.rows, cut.has_same_rows);
    }
  }
  return matches;
}

std::int64_t count_of(std::span<const Span> spans) {
  std::int64_t count = 0;
  std::ranges::for_each(spans, [&](const Span& span) { count += span.count; });
  return count;
}

// The sketch, in `frame`, of zeros with parts of `source` copied over them. The spans' `expected` side is the copy's.
Sketch sketch_of_copy(const TensorView& source, std::span<const Span> spans, const SketchFrame& frame) {
  if (spans.size() == 1 && spans[0].count == frame.elements) {
    return sketch_of({source.dtype, {frame.elements}, source.address(spans[0].actual)}, frame);
  }
  const size_t width = size_of(source.dtype);
  std::vector<std::byte> bytes(static_cast<size_t>(frame.elements) * width);
  for (const Span& span : spans) {
    std::copy_n(source.address(span.actual), span.count * width, bytes.data() + (span.expected * width));
  }
  return sketch_of({source.dtype, {frame.elements}, bytes.data()}, frame);
}

std::vector<Span> in_place(std::span<const Span> spans) {
  std::vector<Span> same(spans.begin(), spans.end());
  std::ranges::for_each(same, [](Span& span) { span.actual = span.expected; });
  return same;
}

Distance distance_of_line(const LineSums& actual, const LineSums& expected, bool has_digests, Axis axis) {
  Distance line;
  for (int i = 0; i < kSketchSums; ++i) {
    const double error = actual.sums[i] - expected.sums[i];
    line.error2 += error * error;
    line.expected2 += expected.sums[i] * expected.sums[i];
    line.drift += error * expected.sums[i];
  }
  std::array<std::int64_t, 2> surplus{};
  for (size_t kind = 0; kind < expected.non_finite.size(); ++kind) {
    const std::int64_t difference = std::int64_t{actual.non_finite[kind]} - expected.non_finite[kind];
    surplus[difference > 0 ? 0 : 1] += std::abs(difference);
    line.expected_non_finite += expected.non_finite[kind];
  }
  line.non_finite = std::ranges::max(surplus);
  line.same_bits = has_digests && actual.digest == expected.digest && line.non_finite == 0 &&
                   line.error2 <= kEqualSums * kEqualSums * line.expected2;
  if (line.same_bits) {  // What is left is the rounding of the sums themselves.
    line.error2 = line.drift = 0;
  }
  line.row_error2 = axis == Axis::kRows ? line.error2 : 0;
  line.row_expected2 = axis == Axis::kRows ? line.expected2 : 0;
  return line;
}

/// By line: the distance, if the parts make up all of the line.
using LineDistances = std::vector<std::optional<Distance>>;

LineDistances distances_of_lines(std::span<const SketchPart* const> parts, const Sketch& expected, Axis axis) {
  std::vector<SketchPart::Line> totals(expected.lines[axis].size());
  for (const SketchPart* part : parts) {
    for (const SketchPart::Line& line : part->lines[axis]) {
      totals[line.number].elements += line.elements;
      totals[line.number].sums += line.sums;
    }
  }
  const bool has_digests = expected.has_digests && std::ranges::all_of(parts, &SketchPart::has_digests);
  LineDistances distances(totals.size());
  for (std::int64_t i = 0; i < std::ssize(totals); ++i) {
    if (totals[i].elements == expected.frame.elements_in(axis, i)) {
      distances[i] = distance_of_line(totals[i].sums, expected.lines[axis][i], has_digests, axis);
    }
  }
  return distances;
}

// A part's squared error per element: in the lines that it has to itself, or else in those along `axis`.
double error_density(const SketchPart& part, const Sketch& expected, const ByAxis<LineDistances>& distances,
                     Axis axis) {
  for (const bool is_own : {true, false}) {
    double error2 = 0;
    double elements = 0;
    for (const Axis each : kAxes) {
      for (const SketchPart::Line& line : part.lines[each]) {
        const std::int64_t all = expected.frame.elements_in(each, line.number);
        if (const auto& distance = distances[each][line.number];
            distance && (is_own ? line.elements == all : each == axis)) {
          error2 += distance->error2 + static_cast<double>(distance->non_finite);
          elements += static_cast<double>(all);
        }
      }
    }
    if (elements > 0) {
      return error2 / elements;
    }
  }
  return 0;
}

Distance share_of(Distance line, double share) {
  for (double* sum : {&line.error2, &line.expected2, &line.drift, &line.row_error2, &line.row_expected2}) {
    *sum *= share;
  }
  for (std::int64_t* count : {&line.non_finite, &line.expected_non_finite}) {
    *count = share > kLeastShare ? std::llround(std::ceil(static_cast<double>(*count) * share)) : 0;
  }
  return line;
}

}  // namespace

SketchPart part_of(const Sketch& actual, const Sketch& expected, std::span<const Span> spans) {
  SketchPart part{.elements = count_of(spans), .has_digests = actual.has_digests, .dtype = actual.dtype};
  const ByAxis<std::vector<LineMatch>> matches = match_lines(actual.frame, expected.frame, spans);
  for (const Axis axis : kAxes) {
    for (std::int64_t i = 0; i < std::ssize(actual.lines[axis]) && !expected.lines[axis].empty(); ++i) {
      if (const LineMatch& match = matches[axis][i];
          match.line >= 0 && match.elements == actual.frame.elements_in(axis, i)) {
        part.lines[axis].push_back({match.line, match.elements, actual.lines[axis][i]});
      }
    }
  }
  return part;
}

SketchPart part_of(const TensorView& actual, const Sketch& expected, std::span<const Span> spans) {
  SketchPart part{.elements = count_of(spans), .dtype = actual.dtype};
  if (!is_floating(actual.dtype)) {
    return part;
  }
  const Sketch copy = sketch_of_copy(actual, spans, expected.frame);
  const ByAxis<std::vector<LineMatch>> matches = match_lines(expected.frame, expected.frame, in_place(spans));
  for (const Axis axis : kAxes) {
    for (std::int64_t i = 0; i < std::ssize(expected.lines[axis]); ++i) {
      if (matches[axis][i].elements > 0) {
        part.lines[axis].push_back({i, matches[axis][i].elements, copy.lines[axis][i]});
      }
    }
  }
  return part;
}

std::optional<Distance> distance(const SketchPart& part, const Sketch& expected) {
  std::optional<Distance> result;
  for (const Axis axis : kAxes) {
    Distance total;
    for (const SketchPart::Line& line : part.lines[axis]) {
      if (line.elements == expected.frame.elements_in(axis, line.number)) {
        total += distance_of_line(line.sums, expected.lines[axis][line.number],
                                  part.has_digests && expected.has_digests, axis);
        total.count += line.elements;
      }
    }
    if (total.count != part.elements) {
      continue;
    }
    if (result) {
      // The rows and the columns give independent estimates.
      result->error2 = (result->error2 + total.error2) / 2;
      result->expected2 = (result->expected2 + total.expected2) / 2;
      result->drift = (result->drift + total.drift) / 2;
      result->non_finite = std::max(result->non_finite, total.non_finite);
    }
    result = result.value_or(total);
    result->same_bits = result->same_bits && total.same_bits && part.dtype == expected.dtype;
  }
  return result;
}

std::optional<Distance> distance(const Sketch& actual, const TensorView& expected, std::span<const Span> spans) {
  if (!is_floating(expected.dtype)) {
    return std::nullopt;
  }
  std::vector<Span> reversed(spans.begin(), spans.end());
  std::ranges::for_each(reversed, [](Span& span) { std::swap(span.actual, span.expected); });
  const Sketch copy = sketch_of_copy(expected, reversed, actual.frame);
  return distance(part_of(actual, copy, in_place(reversed)), copy);
}

std::optional<std::vector<Distance>> shared_distances(std::span<const SketchPart* const> parts,
                                                      const Sketch& expected) {
  const ByAxis<LineDistances> distances{distances_of_lines(parts, expected, Axis::kRows),
                                        distances_of_lines(parts, expected, Axis::kColumns)};
  const auto* axis = std::ranges::find_if(kAxes, [&](Axis each) {
    return std::ranges::all_of(parts, [&](const SketchPart* part) {
      std::int64_t elements = 0;
      for (const SketchPart::Line& line : part->lines[each]) {
        elements += distances[each][line.number] ? line.elements : 0;
      }
      return elements == part->elements;
    });
  });
  if (axis == kAxes.end()) {
    return std::nullopt;
  }
  std::vector<double> densities;
  std::vector<double> totals(distances[*axis].size());
  for (const SketchPart* part : parts) {
    // Parts with no error elsewhere get even shares.
    densities.push_back(std::clamp(error_density(*part, expected, distances, other_axis(*axis)), 1e-200, 1e200));
    for (const SketchPart::Line& line : part->lines[*axis]) {
      totals[line.number] += densities.back() * static_cast<double>(line.elements);
    }
  }
  std::vector<Distance> result;
  for (size_t i = 0; i < parts.size(); ++i) {
    Distance& total =
        result.emplace_back(Distance{.count = parts[i]->elements, .same_bits = parts[i]->dtype == expected.dtype});
    for (const SketchPart::Line& line : parts[i]->lines[*axis]) {
      total += share_of(distances[*axis][line.number].value_or(Distance{}),
                        densities[i] * static_cast<double>(line.elements) / totals[line.number]);
    }
  }
  return result;
}

ByAxis<std::vector<double>> line_errors(std::span<const SketchPart* const> parts, const Sketch& expected) {
  ByAxis<std::vector<double>> errors;
  for (const Axis axis : kAxes) {
    for (const std::optional<Distance>& line : distances_of_lines(parts, expected, axis)) {
      errors[axis].push_back(!line ? -1 : (line->non_finite > 0 ? HUGE_VAL : line->error2));
    }
  }
  return errors;
}

}  // namespace rankwise::tensor
