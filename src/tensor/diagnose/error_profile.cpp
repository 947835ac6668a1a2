#include "tensor/diagnose/error_profile.hpp"

#include <fmt/format.h>

#include <cmath>

#include "tensor/diagnose/aligned_values.hpp"
#include "tensor/diagnose/region.hpp"

namespace rankwise::tensor {
namespace {

constexpr std::int64_t kGrid = 64;
/// The sums for a longer dimension would take more memory than the tensor.
constexpr std::int64_t kMaxSlicesSummed = std::int64_t{1} << 22;
/// Slices are named if they are under the first fraction of all, and the others have under the second of their error.
constexpr double kMaxSlicesNamed = 0.8;
constexpr double kMaxErrorOutside = 0.05;

// Whether all the slices of `dim` that have no error are zero, like the gradient of an embedding's unused rows.
bool is_zero_where_right(const TensorView& reference, size_t dim, const std::vector<double>& errors2) {
  const std::int64_t run = numel_of(Shape(reference.shape.begin() + dim + 1, reference.shape.end()));
  for (std::int64_t start = 0, count = reference.numel(); start < count; start += run) {
    for (std::int64_t i = 0; errors2[start / run % reference.shape[dim]] == 0 && i < run; ++i) {
      if (reference.at(start + i) != 0) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace

std::string slices_noun(size_t dim, size_t dims) {
  if (dims == 1) {
    return "elements";
  }
  if (dim + 1 == dims) {
    return "columns";
  }
  return dims == 2 ? "rows" : fmt::format("slices of dimension {}", dim);
}

ErrorProfile::ErrorProfile(const TensorView& reference, double reference2)
    : reference_(reference), typical_(std::sqrt(reference2 / static_cast<double>(reference.numel()))) {
  typical_ = typical_ > 0 ? typical_ : 1;
  map_.columns = row_length_of(reference.shape);
  map_.rows = reference.numel() / map_.columns;
  map_.grid_rows = static_cast<int>(std::min(kGrid, map_.rows));
  map_.grid_columns = static_cast<int>(std::min(kGrid, map_.columns));
  map_.cells.assign(static_cast<size_t>(map_.grid_rows) * map_.grid_columns, -1);
  for (const std::int64_t size : reference.shape) {
    errors2_.emplace_back(size <= kMaxSlicesSummed ? size : 0);
  }
}

void ErrorProfile::add(const TensorView& actual, std::span<const Span> spans, std::vector<int> ranks) {
  const std::int64_t columns = map_.columns;
  for_each_element(actual, reference_, spans, [&](std::int64_t index, double value, double reference) {
    double error = value == reference || (std::isnan(value) && std::isnan(reference)) ? 0 : std::abs(value - reference);
    error = std::isnan(error) ? HUGE_VAL : error;
    double& cell = map_.cells[(index / columns * map_.grid_rows / map_.rows * map_.grid_columns) +
                              (index % columns * map_.grid_columns / columns)];
    cell = std::max(cell, error / typical_);
    for (size_t dim = errors2_.size(); error > 0 && dim-- > 0; index /= reference_.shape[dim]) {
      if (!errors2_[dim].empty()) {
        errors2_[dim][index % reference_.shape[dim]] += error * error;
      }
    }
  });
  report::ErrorMap::Shard box{
      .ranks = std::move(ranks), .row_begin = spans.front().expected / columns, .column_begin = columns};
  for (const Span& span : spans) {
    const std::int64_t last = span.expected + span.count - 1;
    const bool wraps = last / columns != span.expected / columns;
    box.row_end = std::max(box.row_end, (last / columns) + 1);
    box.column_begin = std::min(box.column_begin, wraps ? 0 : span.expected % columns);
    box.column_end = std::max(box.column_end, wraps ? columns : (last % columns) + 1);
  }
  map_.shards.push_back(std::move(box));
}

std::optional<WrongSlices> find_wrong_slices(const std::vector<double>& errors2, double limit) {
  const auto size = static_cast<double>(std::ranges::count_if(errors2, [](double error2) { return error2 >= 0; }));
  std::vector<std::uint8_t> is_wrong;
  double inside = 0;
  double outside = 0;
  for (const double error2 : errors2) {
    is_wrong.push_back(error2 > limit * limit / size ? 1 : 0);
    (is_wrong.back() != 0 ? inside : outside) += std::max(0.0, error2);
  }
  const Runs runs = runs_of({.last = std::ssize(errors2) - 1, .flags = std::move(is_wrong)});
  const std::int64_t wrong = length_of(runs);
  if (wrong == 0 || static_cast<double>(wrong) >= kMaxSlicesNamed * size || !(outside < inside * kMaxErrorOutside)) {
    return std::nullopt;
  }
  const std::int64_t unnamed = length_of(std::span(runs).subspan(std::min(runs.size(), kMaxNamed)));
  return WrongSlices{name_first_runs(runs) + (unnamed == 0 ? "" : fmt::format(" and {} more", unnamed)), wrong,
                     outside == 0};
}

std::string ErrorProfile::describe(double limit) const {
  std::string text = "spread over the whole tensor";
  std::int64_t fewest = reference_.numel();
  for (size_t dim = 0; dim < errors2_.size(); ++dim) {
    const std::optional<WrongSlices> wrong = find_wrong_slices(errors2_[dim], limit);
    const std::int64_t elements = wrong ? reference_.numel() / std::ssize(errors2_[dim]) * wrong->count : fewest;
    if (wrong && elements < fewest) {
      fewest = elements;
      const char* others = "within rounding";
      if (wrong->is_rest_equal) {
        others = is_zero_where_right(reference_, dim, errors2_[dim]) ? "zero in both runs" : "identical";
      }
      const std::string noun = slices_noun(dim, errors2_.size());
      text = fmt::format("{}{} {} ({} of {} elements); the rest is {}", noun, std::isdigit(noun.back()) != 0 ? ":" : "",
                         wrong->names, elements, reference_.numel(), others);
    }
  }
  return text;
}

}  // namespace rankwise::tensor
