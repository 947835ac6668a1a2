#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/describe_count.hpp"
#include "tensor/diagnose/patterns.hpp"

namespace rankwise::tensor {
namespace {

std::string count_elements(std::int64_t count) { return base::describe_count(count, "element"); }

bool is_infinite(const Value& value) { return std::isinf(value.real()) || std::isinf(value.imag()); }

// Mismatch::infinite does not say which tensor is infinite, and it counts differences that overflow, so the samples
// decide.
std::string describe_infinities(const Mismatch& mismatch) {
  std::int64_t in_actual = 0;
  std::int64_t in_expected = 0;
  for (const Element& element : mismatch.samples) {
    if (std::isinf(error_of(element))) {
      in_actual += is_infinite(element.actual) ? 1 : 0;
      in_expected += is_infinite(element.expected) ? 1 : 0;
    }
  }
  const std::string count = count_elements(mismatch.infinite);
  if ((in_actual == 0) == (in_expected == 0)) {
    return fmt::format("the difference is infinite in {}", count);
  }
  const char* side = in_actual > 0 ? "actual" : "expected";
  return in_actual + in_expected == mismatch.infinite
             ? fmt::format("only {} is infinite in {}", side, count)
             : fmt::format("the difference is infinite in {} (in those sampled, only {} is)", count, side);
}

}  // namespace

std::optional<Pattern> find_non_finite(const Evidence& evidence) {
  const Mismatch& mismatch = evidence.mismatch;
  const std::int64_t count = mismatch.actual_nan + mismatch.expected_nan - mismatch.both_nan + mismatch.infinite;
  if (count == 0) {
    return std::nullopt;
  }
  std::vector<std::string> parts;
  const auto mention = [&](const char* what, std::int64_t elements) {
    if (elements > 0) {
      parts.push_back(fmt::format("{} in {}", what, count_elements(elements)));
    }
  };
  mention("only actual is NaN", mismatch.actual_nan - mismatch.both_nan);
  mention("only expected is NaN", mismatch.expected_nan - mismatch.both_nan);
  mention("both are NaN", mismatch.both_nan);
  if (mismatch.infinite > 0) {
    parts.push_back(describe_infinities(mismatch));
  }
  mention("finite values differ", mismatch.wrong - count);
  return Pattern{report::Cause::kNonFinite, fmt::format("{}", fmt::join(parts, "; "))};
}

std::optional<Pattern> find_zeros(const Evidence& evidence, const Region& region) {
  const Mismatch& mismatch = evidence.mismatch;
  const Elements& large = evidence.large;
  for (const bool in_actual : {true, false}) {
    const auto side = in_actual ? &Element::actual : &Element::expected;
    const auto other = in_actual ? &Element::expected : &Element::actual;
    const std::string& name = in_actual ? evidence.actual_name : evidence.expected_name;
    const std::int64_t zeros = in_actual ? mismatch.actual_zero : mismatch.expected_zero;
    if (!std::ranges::all_of(large, [&](const Element& element) { return element.*side == Value{}; })) {
      continue;
    }
    if (zeros == mismatch.count && zeros >= 3) {
      return Pattern{report::Cause::kZeros, fmt::format("{} is all zeros", name)};
    }
    // In a mask or after a ReLU, half of the wrong elements are zeros by chance.
    const bool filled = region.block && zeros == mismatch.wrong && count_distinct(large, other) >= 4;
    if (large.size() < 20 && !filled) {
      continue;
    }
    if (zeros == mismatch.wrong) {
      return Pattern{report::Cause::kZeros, fmt::format("{} is zero in all {} wrong elements", name, zeros)};
    }
    if (large.size() < evidence.wrong.size()) {
      return Pattern{report::Cause::kZeros,
                     fmt::format("{} is zero in {} of the wrong elements, and the other errors are small{}", name,
                                 zeros, evidence.sample_note(evidence.wrong.size()))};
    }
  }
  return std::nullopt;
}

}  // namespace rankwise::tensor
