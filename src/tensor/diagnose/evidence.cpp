#include "tensor/diagnose/evidence.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <set>

#include "tensor/strided.hpp"

namespace rankwise::tensor {
namespace {

constexpr std::int64_t kMaxReadWhole = 16384;
constexpr size_t kMaxReads = 600;

constexpr std::int64_t kUniformRuns = 32;
constexpr std::int64_t kUniformRunLength = 8;

// Wide dtypes accumulate in themselves, so their error grows with the length of a sum. Narrow ones accumulate in
// float32, and are rounded once for each operation.
double noise_of(double unit) { return std::min(0.04, std::max(8 * unit, std::min(1024 * unit, 1e-4))); }

bool is_finite(const Element& element) { return std::isfinite(error_of(element)); }

Elements sample_uniformly(const ElementReader& actual, const ElementReader& expected, std::int64_t count) {
  Elements uniform;
  const auto take = [&](std::int64_t index, std::int64_t most) {
    const std::vector<Value> actual_run = actual.run(index, most);
    const std::vector<Value> expected_run = expected.run(index, most);
    for (std::int64_t i = 0; i < std::ssize(actual_run); ++i) {
      uniform.push_back({index + i, actual_run[i], expected_run[i]});
    }
  };
  if (count <= kUniformRuns * kUniformRunLength) {
    while (std::ssize(uniform) < count) {
      take(std::ssize(uniform), count);
    }
  } else {
    // One run in each stretch, at an irrational offset so that the runs do not fall in the same columns.
    const std::int64_t stretch = count / kUniformRuns;
    for (std::int64_t run = 0; run < kUniformRuns; ++run) {
      const double part = std::fmod(static_cast<double>(run * run) * std::numbers::phi, 1.0);
      const auto offset = static_cast<std::int64_t>(part * static_cast<double>(stretch - kUniformRunLength));
      take((run * stretch) + offset, kUniformRunLength);
    }
  }
  std::erase_if(uniform, [](const Element& element) { return !is_finite(element); });
  return uniform;
}

// The root mean square, capped so that huge elements such as a mask's -1e9 do not dominate it.
long double typical_of(const Elements& uniform, const Sums& all) {
  std::vector<long double> sizes;
  for (const Element& element : uniform) {
    if (element.expected != Value{}) {
      sizes.push_back(magnitude(element.expected));
    }
  }
  if (sizes.empty() || all.count == 0) {
    return 0;
  }
  const auto quartile = sizes.begin() + ((std::ssize(sizes) - 1) / 4);
  std::ranges::nth_element(sizes, quartile);
  return std::min<long double>(10 * *quartile, std::sqrt(all.expected2 / static_cast<double>(all.count)));
}

}  // namespace

ElementReader::ElementReader(const TensorSource& source) : source_(source) {
  const Shape& shape = source.shape();
  if (const std::int64_t count = numel_of(shape); count <= kMaxReadWhole) {
    buffer_.resize(count * size_of(source.dtype()));
    whole_ = source.read({Shape(shape.size()), shape}, buffer_.data());
  }
}

std::optional<Value> ElementReader::at(std::int64_t index) {
  if (whole_ != nullptr) {
    return load_exact(source_.dtype(), whole_, index);
  }
  if (const auto known = seen_.find(index); known != seen_.end()) {
    return known->second;
  }
  if (seen_.size() == kMaxReads) {
    return std::nullopt;
  }
  return seen_[index] = run(index, 1).front();
}

std::vector<Value> ElementReader::run(std::int64_t index, std::int64_t most) const {
  const Shape& shape = source_.shape();
  const std::int64_t count = shape.empty() ? 1 : std::min(most, shape.back() - (index % shape.back()));
  const std::byte* data = whole_;
  std::vector<std::byte> buffer;
  if (whole_ == nullptr) {
    Box box{unravel(index, shape), Shape(shape.size(), 1)};
    box.extent.back() = count;
    buffer.resize(count * size_of(source_.dtype()));
    data = source_.read(box, buffer.data());
    index = 0;
  }
  std::vector<Value> values(count);
  for (std::int64_t i = 0; i < count; ++i) {
    values[i] = load_exact(source_.dtype(), data, index + i);
  }
  return values;
}

size_t count_distinct(const Elements& elements, Value Element::* side) {
  std::set<std::pair<long double, long double>> values;
  for (const Element& element : elements) {
    values.emplace((element.*side).real(), (element.*side).imag());
  }
  return values.size();
}

long double deviation_of(const Elements& elements, Value Element::* side) {
  const auto count = static_cast<long double>(std::max<size_t>(1, elements.size()));
  Value sum;
  for (const Element& element : elements) {
    sum += element.*side;
  }
  long double squares = 0;
  for (const Element& element : elements) {
    squares += std::norm((element.*side) - (sum / count));
  }
  return std::sqrt(squares / count);
}

std::optional<double> relative_error(const Mismatch& mismatch) {
  const Sums& all = mismatch.all;
  // The squares of float64 values can overflow, or vanish although the values differ.
  if (!std::isfinite(all.error2) || !std::isfinite(all.expected2) || all.count == 0 ||
      (all.error2 == 0 && mismatch.of_wrong.count > 0)) {
    return std::nullopt;
  }
  return all.error2 == 0 ? 0 : std::sqrt(all.error2) / std::sqrt(all.expected2);
}

Evidence::Evidence(const TensorSource& actual_source, const TensorSource& expected_source, const Mismatch& found)
    : mismatch(found),
      dtype(actual_source.dtype()),
      shape(actual_source.shape()),
      actual(actual_source),
      expected(expected_source),
      unit(unit_roundoff(dtype)),
      noise(noise_of(unit)),
      uniform(sample_uniformly(actual, expected, found.count)),
      wrong(found.samples) {
  typical = typical_of(uniform, found.all);
  for (const std::int64_t index : {found.first, found.absolute.index}) {
    const auto place = std::ranges::lower_bound(wrong, index, {}, &Element::index);
    if (place == wrong.end() || place->index != index) {
      wrong.insert(place, {index, actual.run(index, 1).front(), expected.run(index, 1).front()});
    }
  }
  std::erase_if(wrong, [](const Element& element) { return !is_finite(element); });
  std::ranges::copy_if(wrong, std::back_inserter(large), [&](const Element& element) { return is_large(element); });
}

long double Evidence::scale_of(const Element& element) const { return std::max(magnitude(element.expected), typical); }

std::string Evidence::sample_note(size_t checked) const {
  return std::cmp_less(checked, mismatch.wrong) ? fmt::format(", judging by {} samples", checked) : "";
}

}  // namespace rankwise::tensor
