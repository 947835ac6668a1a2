#include "check/judge/location.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "check/judge/tuning.hpp"
#include "tensor/compare/distance.hpp"

namespace rankwise::check {
namespace {

constexpr std::int64_t kGrid = 64;
constexpr size_t kMostRangesNamed = 4;

std::string describe_indices(const std::vector<std::int64_t>& indices) {
  std::string text;
  size_t ranges = 0;
  for (size_t i = 0; i < indices.size(); ++ranges) {
    if (ranges == kMostRangesNamed) {
      return fmt::format("{} and {} more", text, indices.size() - i);
    }
    const std::int64_t begin = indices[i];
    ++i;
    while (i < indices.size() && indices[i] == indices[i - 1] + 1) {
      ++i;
    }
    text += fmt::format("{}{}", text.empty() ? "" : ", ", begin);
    text += indices[i - 1] > begin ? fmt::format("-{}", indices[i - 1]) : "";
  }
  return text;
}

report::ErrorMap::Shard bounding_box(const Piece& piece, std::int64_t columns) {
  report::ErrorMap::Shard box{
      .ranks = piece.ranks, .row_begin = piece.spans.front().expected / columns, .column_begin = columns};
  for (const tensor::Span& span : piece.spans) {
    const std::int64_t last = span.expected + span.count - 1;
    const bool wraps = last / columns != span.expected / columns;
    box.row_end = std::max(box.row_end, (last / columns) + 1);
    box.column_begin = std::min(box.column_begin, wraps ? 0 : span.expected % columns);
    box.column_end = std::max(box.column_end, wraps ? columns : (last % columns) + 1);
  }
  return box;
}

// The squared error in each slice of each dimension.
using Energies = std::vector<std::vector<double>>;

void accumulate(const Piece& piece, const tensor::TensorView& expected, double typical, Energies& energies,
                report::ErrorMap& map) {
  const tensor::Tensor actual = piece.value.open();
  for (const tensor::Span& span : piece.spans) {
    for (std::int64_t i = 0; i < span.count; ++i) {
      const double mine = actual.at(span.actual + i);
      const double theirs = expected.at(span.expected + i);
      double error = mine == theirs || (std::isnan(mine) && std::isnan(theirs)) ? 0 : std::abs(mine - theirs);
      error = std::isnan(error) ? std::numeric_limits<double>::infinity() : error;
      std::int64_t offset = span.expected + i;
      double& cell = map.cells[(offset / map.columns * map.grid_rows / map.rows * map.grid_columns) +
                               (offset % map.columns * map.grid_columns / map.columns)];
      cell = std::max(cell, error / typical);
      for (size_t dim = energies.size(); error > 0 && dim-- > 0; offset /= expected.shape[dim]) {
        if (!energies[dim].empty()) {
          energies[dim][offset % expected.shape[dim]] += error * error;
        }
      }
    }
  }
}

// Whether all the slices of `dim` that have no error are zero, like the gradient of an embedding's unused rows.
bool is_zero_where_right(const tensor::TensorView& expected, size_t dim, const std::vector<double>& energy) {
  const std::int64_t run = tensor::numel_of(tensor::Shape(expected.shape.begin() + dim + 1, expected.shape.end()));
  for (std::int64_t start = 0, count = expected.numel(); start < count; start += run) {
    for (std::int64_t i = 0; energy[start / run % expected.shape[dim]] == 0 && i < run; ++i) {
      if (expected.at(start + i) != 0) {
        return false;
      }
    }
  }
  return true;
}

// The fewest slices of one dimension outside which the tensor is right.
std::string describe_extent(const Energies& energies, const tensor::TensorView& expected, const Limit& limit) {
  std::string text = "spread over the whole tensor";
  double smallest = tuning::kMostSlicesNamed;
  for (size_t dim = 0; dim < energies.size(); ++dim) {
    const std::vector<double>& energy = energies[dim];
    const double share = limit.whole * limit.whole / static_cast<double>(std::max<size_t>(1, energy.size()));
    std::vector<std::int64_t> wrong;
    double rest = 0;
    double inside = 0;
    for (size_t index = 0; index < energy.size(); ++index) {
      (energy[index] > share ? inside : rest) += energy[index];
      if (energy[index] > share) {
        wrong.push_back(static_cast<std::int64_t>(index));
      }
    }
    const double part = static_cast<double>(wrong.size()) / static_cast<double>(energy.size());
    if (!wrong.empty() && part < smallest && rest < inside * tuning::kErrorOutside) {
      smallest = part;
      const char* others = "within rounding";
      if (rest == 0) {
        others = is_zero_where_right(expected, dim, energy) ? "zero in both runs" : "identical";
      }
      const std::string noun = slices_noun(dim, energies.size());
      text = fmt::format("{}{} {} ({} of {} elements); the rest is {}", noun, std::isdigit(noun.back()) != 0 ? ":" : "",
                         describe_indices(wrong), expected.numel() / std::ssize(energy) * std::ssize(wrong),
                         expected.numel(), others);
    }
  }
  return text;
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

std::string describe_cut(const Spans& spans, const tensor::Shape& shape) {
  if (shape.size() < 2) {
    return "elements";
  }
  return spans.front().count % shape.back() == 0 ? "rows" : "columns";
}

Location locate_error(const Target& target, const Limit& limit) {
  const tensor::Tensor expected = target.expected.open();
  report::ErrorMap map;
  map.columns = tensor::row_length_of(expected.shape);
  map.rows = expected.numel() / map.columns;
  map.grid_rows = static_cast<int>(std::min(kGrid, map.rows));
  map.grid_columns = static_cast<int>(std::min(kGrid, map.columns));
  map.cells.assign(static_cast<size_t>(map.grid_rows) * map.grid_columns, -1);
  Energies energies;
  for (const std::int64_t size : expected.shape) {
    energies.emplace_back(size <= tuning::kLongestDimension ? size : 0);
  }
  const double typical = std::sqrt(target.total.expected2 / static_cast<double>(expected.numel()));
  for (const auto& copies : target.copies()) {
    const Piece& worst =
        **std::ranges::max_element(copies, {}, [&](const Piece* p) { return limit.ratio(p->distance); });
    accumulate(worst, expected, typical > 0 ? typical : 1, energies, map);
    report::ErrorMap::Shard& box = map.shards.emplace_back(bounding_box(worst, map.columns));
    for (const Piece* copy : copies) {
      std::ranges::copy(copy == &worst ? std::vector<int>{} : copy->ranks, std::back_inserter(box.ranks));
    }
    std::ranges::sort(box.ranks);
  }
  return {.text = describe_extent(energies, expected, limit), .map = std::move(map)};
}

}  // namespace rankwise::check
