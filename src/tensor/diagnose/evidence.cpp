#include "tensor/diagnose/evidence.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

namespace rankwise::tensor {
namespace {

constexpr std::int64_t kSurveyRuns = 32;
constexpr std::int64_t kSurveyRunLength = 8;

// Wide dtypes accumulate in themselves, so their error grows with the length of a sum. Narrow ones accumulate in
// float32, and are rounded once for each operation.
double noise_of(double unit) { return std::min(0.04, std::max(8 * unit, std::min(1024 * unit, 1e-4))); }

bool is_finite(const Element& element) { return std::isfinite(error_of(element)); }

Elements take_survey(const Probe& actual, const Probe& expected, std::int64_t count) {
  Elements survey;
  const auto take = [&](std::int64_t index, std::int64_t most) {
    const std::vector<Value> mine = actual.run(index, most);
    const std::vector<Value> theirs = expected.run(index, most);
    for (std::int64_t i = 0; i < std::ssize(mine); ++i) {
      survey.push_back({index + i, mine[i], theirs[i]});
    }
  };
  if (count <= kSurveyRuns * kSurveyRunLength) {
    while (std::ssize(survey) < count) {
      take(std::ssize(survey), count);
    }
  } else {
    // One run in each stretch, at an irrational step, so that the runs do not line up in the same columns.
    const std::int64_t stretch = count / kSurveyRuns;
    for (std::int64_t run = 0; run < kSurveyRuns; ++run) {
      const double part = std::fmod(static_cast<double>(run * run) * std::numbers::phi, 1.0);
      const auto offset = static_cast<std::int64_t>(part * static_cast<double>(stretch - kSurveyRunLength));
      take((run * stretch) + offset, kSurveyRunLength);
    }
  }
  std::erase_if(survey, [](const Element& element) { return !is_finite(element); });
  return survey;
}

// The root mean square, unless huge elements such as a mask's -1e9 make that far larger than most.
long double typical_of(const Elements& survey, const Sums& all) {
  std::vector<long double> sizes;
  for (const Element& element : survey) {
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

size_t count_distinct(const Elements& elements, Value Element::* side) {
  std::vector<std::pair<long double, long double>> values;
  values.reserve(elements.size());
  for (const Element& element : elements) {
    values.emplace_back((element.*side).real(), (element.*side).imag());
  }
  std::ranges::sort(values);
  return values.size() - std::ranges::unique(values).size();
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
      survey(take_survey(actual, expected, found.count)),
      wrong(found.samples) {
  typical = typical_of(survey, found.all);
  for (const std::int64_t index : {found.first, found.absolute.index}) {
    const auto place = std::ranges::lower_bound(wrong, index, {}, &Element::index);
    if (place == wrong.end() || place->index != index) {
      wrong.insert(place, {index, actual.run(index, 1).front(), expected.run(index, 1).front()});
    }
  }
  std::erase_if(wrong, [](const Element& element) { return !is_finite(element); });
  std::ranges::copy_if(wrong, std::back_inserter(gross), [&](const Element& element) { return is_gross(element); });
}

long double Evidence::scale_of(const Element& element) const { return std::max(magnitude(element.expected), typical); }

std::string Evidence::basis(size_t checked) const {
  return std::cmp_less(checked, mismatch.wrong) ? fmt::format(", judging by {} samples", checked) : "";
}

}  // namespace rankwise::tensor
