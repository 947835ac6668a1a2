#include "tensor/diagnose/region.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "tensor/diagnose/python_repr.hpp"
#include "tensor/strided.hpp"

namespace rankwise::tensor {
namespace {

constexpr double kMinInShards = 8;  // Fewer wrong or right elements fill some shard by chance.

/// The positions of one dimension outside which nothing is wrong.
struct Band {
  size_t dim = 0;
  Runs runs;
  std::int64_t slack = 0;       ///< How far a border may lie from that of the fault.
  bool is_approximate = false;  ///< The inner borders are rounded.
};

double ratio(std::int64_t part, std::int64_t whole) { return static_cast<double>(part) / static_cast<double>(whole); }

/// The step at which equal runs follow one another through the whole dimension, or 0.
std::int64_t period_of(const Runs& runs, std::int64_t size) {
  if (runs.size() < 4) {
    return 0;
  }
  const std::int64_t period = runs[1].begin - runs[0].begin;
  for (std::int64_t i = 0; i < std::ssize(runs); ++i) {
    if (runs[i].begin != runs[0].begin + (i * period) || runs[i].end != std::min(size, runs[0].end + (i * period))) {
      return 0;
    }
  }
  return runs[0].end <= period && runs.back().begin + period >= size ? period : 0;
}

// Whether chance would hardly keep `count` randomly scattered elements within so few runs of this total length.
bool is_significant(const Runs& runs, std::int64_t size, std::int64_t count) {
  const double borders = period_of(runs, size) > 0 ? 3 : 2 * static_cast<double>(runs.size());
  return static_cast<double>(count) * std::log(ratio(size, length_of(runs))) > (borders * std::log(size)) + 5;
}

std::string describe_run(const Interval& run) {
  return run.end - run.begin == 1 ? fmt::format("{}", run.begin) : fmt::format("{}-{}", run.begin, run.end - 1);
}

std::string describe_band(const Band& band, const Shape& shape) {
  const Runs& runs = band.runs;
  const std::int64_t period = period_of(runs, shape[band.dim]);
  std::string noun = fmt::format("dimension {}, position", band.dim);
  if (shape.size() <= 2) {
    noun = shape.size() == 1 ? "element" : (band.dim == 0 ? "row" : "column");
  }
  noun += fmt::format("{}{}", length_of(runs) > 1 ? "s" : "", band.is_approximate ? " near" : "");
  if (period > 0) {
    return fmt::format("{} {}, {} and so on, every {}", noun, describe_run(runs[0]), describe_run(runs[1]), period);
  }
  const size_t more = runs.size() - std::min(runs.size(), kMaxNamed);
  return fmt::format("{} {}{}", noun, name_first_runs(runs),
                     more == 0 ? "" : fmt::format(" and {} more up to {}", more, runs.back().end - 1));
}

/// The shards of torch.chunk(`parts`) that the band consists of, or none if it does not lie on their borders.
Shape shards_in(const Band& band, std::int64_t size, std::int64_t parts) {
  const std::int64_t width = (size + parts - 1) / parts;
  // Only usual numbers of parts are tried, since any run lies on the borders of some split.
  const bool usual = size % parts == 0 || parts <= 4 || parts == 8;
  if (!usual || width < (parts > 8 ? 8 : 2) || width * (parts - 1) >= size) {
    return {};
  }
  const std::int64_t slack = std::min(band.slack, width / 8);
  Shape shards;
  for (const Interval& run : band.runs) {
    const std::int64_t first = (run.begin + slack) / width;
    const std::int64_t last = (run.end - 1 - slack) / width;
    if (last < first || std::abs(run.begin - (first * width)) > slack ||
        std::abs(run.end - std::min(size, (last + 1) * width)) > slack) {
      return {};
    }
    for (std::int64_t shard = first; shard <= last; ++shard) {
      shards.push_back(shard);
    }
  }
  return std::ssize(shards) < parts && (parts <= 8 || shards.size() <= 2) ? shards : Shape{};
}

std::string name_shards(const Shape& shards, std::int64_t parts) {
  if (shards.size() == 1) {
    return fmt::format("shard {} of {}", shards[0], parts);
  }
  return fmt::format("shards {} and {} of {}", fmt::join(shards.begin(), shards.end() - 1, ", "), shards.back(), parts);
}

// The tensors do not say how many ranks there were, so the next finer split is named too.
std::string describe_shards(const Band& band, std::int64_t size) {
  for (const std::int64_t parts : {2, 4, 3, 8, 6, 5, 7, 16, 32, 64}) {
    if (const Shape shards = shards_in(band, size, parts); !shards.empty()) {
      const Shape finer = shards.size() == 1 && parts <= 4 ? shards_in(band, size, 2 * parts) : Shape{};
      return name_shards(shards, parts) + (finer.empty() ? "" : ", or " + name_shards(finer, 2 * parts));
    }
  }
  return "";
}

std::vector<Band> flagged_bands(const Mismatch& mismatch, const Shape& shape) {
  std::vector<Runs> runs;
  std::int64_t volume = 1;
  for (const AxisMask& mask : mismatch.masks) {
    volume *= length_of(runs.emplace_back(runs_of(mask)));
  }
  std::vector<Band> bands;
  for (size_t dim = 0; dim < runs.size(); ++dim) {
    const AxisMask& mask = mismatch.masks[dim];
    const std::int64_t length = length_of(runs[dim]);
    if (length == shape[dim]) {
      continue;
    }
    const Runs hull{{mask.first, mask.last + 1}};
    const bool simple = runs[dim].size() <= kMaxNamed || period_of(runs[dim], shape[dim]) > 0;
    const bool gaps_are_significant = is_significant(runs[dim], length_of(hull), mismatch.wrong);
    if ((simple && volume == mismatch.wrong) || gaps_are_significant) {
      bands.push_back({dim, runs[dim], mask.granularity - 1, mask.granularity > 1 && runs[dim].size() > 1});
    } else if (is_significant(hull, shape[dim], mismatch.wrong)) {
      // Where only most elements are wrong, the outermost of a shard may be right by chance.
      const bool holes = mismatch.wrong < length_of(hull);
      bands.push_back({dim, hull, holes ? 8 : 0});
    }
  }
  return bands;
}

// Under a tight tolerance, rounding puts wrong elements everywhere, but the large errors may still lie in a few shards.
std::optional<Band> sampled_band(const Evidence& evidence) {
  const Shape& shape = evidence.shape;
  const Shape strides = row_major_strides(shape);
  Elements large = evidence.large;
  std::ranges::copy_if(evidence.uniform, std::back_inserter(large),
                       [&](const Element& element) { return evidence.is_large(element); });
  std::optional<Band> best;
  double smallest = 1;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    for (const std::int64_t parts : {2, 3, 4, 8}) {
      const std::int64_t width = (shape[dim] + parts - 1) / parts;
      Interval run{shape[dim], 0};
      for (const Element& element : large) {
        const std::int64_t begin = element.index / strides[dim] % shape[dim] / width * width;
        run = {std::min(run.begin, begin), std::max(run.end, std::min(shape[dim], begin + width))};
      }
      const double share = ratio(run.end - run.begin, shape[dim]);
      if (share < smallest && is_significant({run}, shape[dim], std::ssize(evidence.large))) {
        smallest = share;
        best = Band{dim, {run}};
      }
    }
  }
  return best;
}

// Estimates the number of large errors from the uniform sample. The wrong samples favour parts with few errors.
double estimate_large(const Band& band, const Evidence& evidence) {
  const std::int64_t stride = row_major_strides(evidence.shape)[band.dim];
  const std::int64_t size = evidence.shape[band.dim];
  std::int64_t inside = 0;
  std::int64_t large = 0;
  for (const Element& element : evidence.uniform) {
    const std::int64_t position = element.index / stride % size;
    inside += position >= band.runs[0].begin && position < band.runs[0].end ? 1 : 0;
    large += evidence.is_large(element) ? 1 : 0;
  }
  return inside == 0
             ? 0
             : ratio(large, inside) * ratio(length_of(band.runs), size) * static_cast<double>(evidence.mismatch.count);
}

Region describe_bands(const std::vector<Band>& bands, const Shape& shape, double wrong) {
  auto volume = static_cast<double>(numel_of(shape));
  bool simple = true;
  bool single = true;
  for (const Band& band : bands) {
    volume *= ratio(length_of(band.runs), shape[band.dim]);
    simple = simple && (band.runs.size() <= kMaxNamed || period_of(band.runs, shape[band.dim]) > 0);
    single = single && band.runs.size() == 1;
  }
  Region region{.solid = simple && wrong > volume / 2, .block = single && wrong > volume - 0.5};
  const bool enough = std::min(wrong, static_cast<double>(numel_of(shape)) - volume) >= kMinInShards;
  std::vector<std::string> places;
  std::vector<std::string> cuts;
  for (const Band& band : bands) {
    const std::string shards = region.solid && enough ? describe_shards(band, shape[band.dim]) : "";
    places.push_back(describe_band(band, shape) + (shards.empty() ? "" : fmt::format(" ({})", shards)));
    if (!shards.empty()) {
      cuts.push_back(fmt::format("{} along dimension {}", shards.substr(0, shards.find(", or")), band.dim));
    }
  }
  region.text = fmt::format("{}", fmt::join(places, "; "));
  if (wrong < volume * 0.95) {
    region.text += fmt::format("; {:.2g}% of the elements there", 100 * wrong / volume);
  }
  if (cuts.size() == bands.size()) {
    region.shards = fmt::format("{}", fmt::join(cuts, " and "));
  }
  return region;
}

std::string describe_scatter(const Mismatch& mismatch, const Shape& shape) {
  if (mismatch.wrong == std::ssize(mismatch.samples) && mismatch.samples.size() <= kMaxNamed) {
    std::vector<std::string> places(mismatch.samples.size());
    std::ranges::transform(mismatch.samples, places.begin(),
                           [&](const Element& element) { return python_tuple(unravel(element.index, shape)); });
    return fmt::format("at {}", fmt::join(places, ", "));
  }
  return fmt::format("{} the tensor, first at {}", 2 * mismatch.wrong > mismatch.count ? "all over" : "scattered over",
                     python_tuple(unravel(mismatch.first, shape)));
}

}  // namespace

Runs runs_of(const AxisMask& mask) {
  Runs runs;
  const std::vector<std::uint8_t>& flags = mask.flags;
  for (auto end = flags.begin();;) {
    const auto begin = std::find_if(end, flags.end(), [](std::uint8_t flag) { return flag != 0; });
    if (begin == flags.end()) {
      return runs;
    }
    end = std::find(begin, flags.end(), 0);
    runs.push_back({std::max(mask.first, (begin - flags.begin()) * mask.granularity),
                    std::min(mask.last + 1, (end - flags.begin()) * mask.granularity)});
  }
}

std::int64_t length_of(std::span<const Interval> runs) {
  std::int64_t length = 0;
  for (const Interval& run : runs) {
    length += run.end - run.begin;
  }
  return length;
}

std::string name_first_runs(const Runs& runs) {
  std::string text;
  for (size_t i = 0; i < std::min(runs.size(), kMaxNamed); ++i) {
    text += (i > 0 ? ", " : "") + describe_run(runs[i]);
  }
  return text;
}

Region locate(const Evidence& evidence) {
  const Mismatch& mismatch = evidence.mismatch;
  const Shape& shape = evidence.shape;
  if (mismatch.wrong == 1 && !mismatch.samples.empty()) {
    const Element& element = mismatch.samples.front();
    return {.text = fmt::format(
                "one element, at {}: {} where {} is expected", python_tuple(unravel(element.index, shape)),
                python_item(evidence.dtype, element.actual), python_item(evidence.dtype, element.expected))};
  }
  const auto wrong = static_cast<double>(mismatch.wrong);
  if (const std::vector<Band> bands = flagged_bands(mismatch, shape); !bands.empty()) {
    return describe_bands(bands, shape, wrong);
  }
  const bool mixed = evidence.large.size() >= 16 && evidence.large.size() < evidence.wrong.size();
  if (const std::optional<Band> band = mixed ? sampled_band(evidence) : std::nullopt) {
    if (Region region = describe_bands({*band}, shape, estimate_large(*band, evidence)); !region.shards.empty()) {
      region.text = fmt::format("the large errors among the samples lie in {}; small ones lie elsewhere too",
                                region.text.substr(0, region.text.find(';')));
      region.shards += evidence.sample_note(evidence.large.size());
      region.block = false;
      return region;
    }
  }
  if (mismatch.wrong == mismatch.count) {
    return {.text = "every element", .block = true};
  }
  return {.text = describe_scatter(mismatch, shape)};
}

}  // namespace rankwise::tensor
