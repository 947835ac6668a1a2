#include "check/align/slices.hpp"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "check/align/tuning.hpp"

namespace rankwise::check {
namespace {

struct Slicing {
  std::int64_t outer = 1;
  std::int64_t count = 1;
  std::int64_t inner = 1;

  Slicing(const tensor::Shape& shape, size_t dim) : count(shape[dim]) {
    for (size_t other = 0; other < shape.size(); ++other) {
      if (other != dim) {
        (other < dim ? outer : inner) *= shape[other];
      }
    }
  }

  [[nodiscard]] std::int64_t length() const { return outer * inner; }
  [[nodiscard]] std::int64_t offset(std::int64_t slice, std::int64_t element) const {
    return ((((element / inner) * count) + slice) * inner) + (element % inner);
  }
};

void append_probes(const tensor::TensorView& tensor, size_t dim, std::int64_t width, std::vector<double>& probes) {
  const Slicing slicing(tensor.shape, dim);
  for (std::int64_t slice = 0; slice < slicing.count; ++slice) {
    for (std::int64_t i = 0; i < width; ++i) {
      // The added i keeps an even stride from landing on one feature every time.
      const std::int64_t stride = slicing.length() / width;
      probes.push_back(tensor.at(slicing.offset(slice, (i * stride) + (i % stride))));
    }
  }
}

}  // namespace

SliceHashes hash_slices(const tensor::TensorView& tensor, size_t dim) {
  const Slicing slicing(tensor.shape, dim);
  SliceHashes hashes(slicing.count, 0);
  std::vector<double> values(std::min<std::int64_t>(slicing.inner, 4096));
  std::int64_t offset = 0;
  for (std::int64_t outer = 0; outer < slicing.outer; ++outer) {
    for (std::uint64_t& hash : hashes) {
      for (std::int64_t left = slicing.inner; left > 0;) {
        const std::int64_t count = std::min(left, std::ssize(values));
        for (std::int64_t i = 0; i < count; ++i) {
          values[i] = tensor.at(offset++);
        }
        hash = XXH3_64bits_withSeed(values.data(), count * sizeof(double), hash);
        left -= count;
      }
    }
  }
  return hashes;
}

const SliceHashes& SliceCache::of(const RecordedTensor& source, size_t dim, const LineForm& form) {
  const auto [place, is_new] = hashes_.try_emplace({source.event->hash, dim, form});
  if (is_new) {
    place->second = hash_slices(form.digests(source), form.place_of(dim));
  }
  return place->second;
}

std::int64_t count_distinct(SliceHashes hashes) {
  std::ranges::sort(hashes);
  return std::ranges::unique(hashes).begin() - hashes.begin();
}

IndexMap match_exactly(const SliceHashes& actual, const SliceHashes& reference) {
  std::unordered_map<std::uint64_t, std::vector<size_t>> places;
  for (size_t i = 0; i < reference.size(); ++i) {
    if (auto& list = places[reference[i]]; list.size() < tuning::kMaxTies) {
      list.push_back(i);
    }
  }
  IndexMap map(actual.size(), kUnmapped);
  for (size_t i = 0; i < actual.size();) {
    size_t start = 0;
    size_t longest = 0;
    if (const auto found = places.find(actual[i]); found != places.end()) {
      for (const size_t place : found->second) {
        size_t run = 1;
        while (i + run < actual.size() && place + run < reference.size() && actual[i + run] == reference[place + run]) {
          ++run;
        }
        if (run > longest) {
          start = place;
          longest = run;
        }
      }
    }
    for (size_t k = 0; k < longest; ++k) {
      map[i + k] = static_cast<std::int64_t>(start + k);
    }
    i += std::max<size_t>(longest, 1);
  }
  return map;
}

void match_nearly(const tensor::TensorView& actual, const std::vector<tensor::TensorView>& reference, size_t dim,
                  IndexMap& map) {
  const std::int64_t width = std::min(Slicing(actual.shape, dim).length(), tuning::kSliceElements);
  std::int64_t choices = 0;
  for (const tensor::TensorView& tensor : reference) {
    choices += tensor.shape[dim];
  }
  const std::int64_t missing = std::ssize(map) - count_mapped(map);
  if (!tensor::is_floating(actual.dtype) || width < tuning::kMinSliceElements || missing == 0 ||
      missing * choices > tuning::kMaxSlicePairs) {
    return;
  }
  std::vector<double> actual_probes;
  std::vector<double> reference_probes;
  append_probes(actual, dim, width, actual_probes);
  for (const tensor::TensorView& tensor : reference) {
    append_probes(tensor, dim, width, reference_probes);
  }
  for (std::int64_t slice = 0; slice < std::ssize(map); ++slice) {
    if (map[slice] != kUnmapped) {
      continue;
    }
    const double* values = &actual_probes[slice * width];
    const double size = std::inner_product(values, values + width, values, 0.0);
    double nearest = std::numeric_limits<double>::infinity();
    double second = nearest;
    std::int64_t best = kUnmapped;
    for (std::int64_t choice = 0; choice < choices; ++choice) {
      double error2 = 0;
      for (std::int64_t i = 0; i < width; ++i) {
        const double difference = values[i] - reference_probes[(choice * width) + i];
        error2 += difference * difference;
      }
      // An equal distance comes from a copy of the nearest slice, which does not make the match ambiguous.
      if (error2 < nearest) {
        second = std::exchange(nearest, error2);
        best = choice;
      } else if (error2 > nearest) {
        second = std::min(second, error2);
      }
    }
    const double margin = tuning::nearest_slice_ratio(width);
    if (nearest <= margin * size && nearest <= margin * second) {
      map[slice] = best;
    }
  }
}

bool agree_except(const tensor::Shape& first, const tensor::Shape& second, size_t dim) {
  if (first.size() != second.size() || dim >= first.size()) {
    return false;
  }
  tensor::Shape resized = first;
  resized[dim] = second[dim];
  return resized == second;
}

std::optional<size_t> only_differing_dim(const tensor::Shape& actual, const tensor::Shape& reference) {
  for (size_t dim = 0; dim < actual.size(); ++dim) {
    if (agree_except(actual, reference, dim) && actual[dim] != reference[dim]) {
      return dim;
    }
  }
  return std::nullopt;
}

std::vector<IndexMap> common_splits(std::int64_t size, std::int64_t whole) {
  std::vector<IndexMap> splits;
  if (size == 0 || whole / size > tuning::kMaxParts) {
    return splits;
  }
  // In an uneven split the larger parts come first, so each part lies a multiple of its size from one end.
  std::set<std::int64_t> starts;
  for (std::int64_t start = 0; start + size <= whole; start += size) {
    starts.insert({start, whole - size - start});
  }
  for (const std::int64_t start : starts) {
    splits.push_back(index_range(start, size));
  }
  if (const std::int64_t rest = whole % size; rest > 0) {  // The last or only part, padded.
    splits.push_back(index_range(whole - rest, rest));
    splits.back().resize(size, kUnmapped);
    return splits;
  }
  const std::int64_t parts = whole / size;
  for (std::int64_t part = 0; size > 1 && parts > 1 && part < parts; ++part) {
    splits.push_back(index_range(part, size, parts));
    if (const std::int64_t half = size / 2; size % 2 == 0) {
      splits.push_back(index_range(part * half, half));
      std::ranges::copy(index_range(whole - ((part + 1) * half), half), std::back_inserter(splits.back()));
    }
  }
  return splits;
}

}  // namespace rankwise::check
