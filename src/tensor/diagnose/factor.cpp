#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "tensor/diagnose/patterns.hpp"
#include "tensor/diagnose/python_repr.hpp"

namespace rankwise::tensor {
namespace {

/// The largest fraction of the error that a fitted factor or offset may leave.
constexpr double kMaxUnexplained = 0.15;

/// actual = factor * expected + offset, with one of the two fitted.
struct LinearFit {
  long double factor = 1;
  long double offset = 0;
  long double residual = 0;  ///< The root mean square of what the fit does not explain.
  long double margin = 0;    ///< The standard error of the fitted number.
  bool fits = false;
};

long double root_mean(long double squares, const Elements& elements) {
  return std::sqrt(squares / static_cast<long double>(elements.size()));
}

LinearFit evaluate(LinearFit line, const Elements& elements, const Evidence& evidence) {
  long double residual2 = 0;
  long double error2 = 0;
  long double expected2 = 0;
  size_t explained = 0;
  for (const Element& element : elements) {
    const long double residual = magnitude(element.actual - (element.expected * line.factor) - line.offset);
    residual2 += residual * residual;
    error2 += std::norm(element.actual - element.expected);
    expected2 += std::norm(element.expected);
    explained += residual <= std::min(error_of(element), magnitude(element.actual)) / 4 ? 1 : 0;
  }
  const auto count = static_cast<double>(elements.size());
  line.residual = root_mean(residual2, elements);
  line.margin = line.residual / std::sqrt(line.offset == 0 ? expected2 : count);
  const long double error = root_mean(error2, elements);
  // Unrelated values leave a residual as small as a fraction p of the error about once in p ^ (1 - count) times.
  const double part = std::min(kMaxUnexplained, std::pow(1e-7, 1 / (count - 1)));
  // Three conditions. Any two tensors with a large mean differ by about a factor, so the fit must also explain how
  // actual varies. One huge element decides a sum of squares, so most elements must agree. Errors of one rounding unit
  // all look alike, so the error must be larger.
  line.fits = line.residual <= part * std::min(error, deviation_of(elements, &Element::actual)) &&
              4 * explained >= 3 * elements.size() && error > 3 * evidence.unit * root_mean(expected2, elements);
  return line;
}

/// The least-squares factor, and the least-squares offset.
std::pair<LinearFit, LinearFit> fit_factor_and_offset(const Elements& elements, const Evidence& evidence) {
  long double product = 0;
  long double expected2 = 0;
  long double difference = 0;
  for (const Element& element : elements) {
    product += (element.actual.real() * element.expected.real()) + (element.actual.imag() * element.expected.imag());
    expected2 += std::norm(element.expected);
    difference += element.actual.real() - element.expected.real();
  }
  return {evaluate({.factor = product / expected2}, elements, evidence),
          evaluate({.offset = difference / static_cast<long double>(elements.size())}, elements, evidence)};
}

bool holds_in(const Sums& sums, const LinearFit& line, bool complex) {
  const long double excess = line.factor - 1;
  const long double shifted = static_cast<long double>(sums.count) / (complex ? 2 : 1);
  const long double residual2 = sums.error2 + (excess * ((excess * sums.expected2) - (2 * sums.drift))) +
                                (line.offset * ((line.offset * shifted) - (2 * sums.error)));
  return residual2 <= kMaxUnexplained * kMaxUnexplained * sums.error2;
}

/// `value` with no more digits than its margin supports.
std::string describe_fitted(long double value, long double margin) {
  const auto number = static_cast<double>(value);
  for (int digits = 1;; ++digits) {
    const double rounded = std::stod(fmt::format("{:.{}g}", number, digits));
    if (digits == 9 || std::abs(rounded - number) <= 4 * margin) {
      return fmt::format("{}", rounded);
    }
  }
}

std::string describe_factor(const LinearFit& line, double unit) {
  const long double size = std::abs(line.factor);
  // Rounding errors of a product do not average out completely.
  const long double margin = std::max({line.margin, size * unit / 16, size * 1e-10L});
  const long double divisor = std::round(1 / size);
  if (divisor >= 2 && divisor <= 1 << 20 && std::abs(size - (1 / divisor)) <= 4 * margin &&
      margin * divisor * divisor < 0.05) {
    return fmt::format("{}1/{}", line.factor < 0 ? "-" : "", static_cast<std::int64_t>(divisor));
  }
  return describe_fitted(line.factor, margin);
}

std::string describe_offset(const LinearFit& line, double unit) {
  const long double size = std::abs(line.offset);
  return fmt::format("{} {}", line.offset < 0 ? "minus" : "plus",
                     describe_fitted(size, std::max({line.margin, line.residual / 8, size * unit / 16})));
}

/// `whole` says that `elements` are a sample of all the wrong ones, so the fit must also hold in the mismatch's sums.
std::optional<Pattern> fit(const Elements& elements, bool whole, const Evidence& evidence) {
  const Mismatch& mismatch = evidence.mismatch;
  auto [factor, offset] = fit_factor_and_offset(elements, evidence);
  // If the wrong elements are only the tail of a wider error, they all lie just past the tolerance and look like an
  // offset. The fit must then hold for all the elements.
  const bool tail = mismatch.of_wrong.error2 < 0.9 * mismatch.all.error2;
  for (LinearFit* line : {&factor, &offset}) {
    line->fits =
        line->fits && (!whole || holds_in(tail ? mismatch.all : mismatch.of_wrong, *line, is_complex(evidence.dtype)));
  }
  const std::string place = mismatch.wrong == mismatch.count ? "" : " in the wrong elements";
  const std::string scope = whole ? place : " where the error is large" + evidence.sample_note(elements.size());
  if (factor.fits && (!offset.fits || 3 * factor.residual < offset.residual)) {
    return Pattern{report::Cause::kScale,
                   fmt::format("{} is {} times {}{}", evidence.actual_name, describe_factor(factor, evidence.unit),
                               evidence.expected_name, scope)};
  }
  if (offset.fits && (!factor.fits || 3 * offset.residual < factor.residual)) {
    return Pattern{report::Cause::kOffset, fmt::format("{} is {} {}{}", evidence.actual_name, evidence.expected_name,
                                                       describe_offset(offset, evidence.unit), scope)};
  }
  if (factor.fits) {
    return Pattern{report::Cause::kValues,
                   fmt::format("{1} times {0} fits as well as {0} {2}{3}", evidence.expected_name,
                               describe_factor(factor, evidence.unit), describe_offset(offset, evidence.unit), scope)};
  }
  return std::nullopt;
}

}  // namespace

std::optional<Pattern> find_factor_or_offset(const Evidence& evidence) {
  const Elements& wrong = evidence.wrong;
  const Elements& large = evidence.large;
  const size_t distinct = count_distinct(wrong, &Element::expected);
  if (distinct == 1 && large.size() >= 3 && count_distinct(wrong, &Element::actual) == 1) {
    return Pattern{report::Cause::kValues,
                   fmt::format("{} is {} where {} is expected{}", evidence.actual_name,
                               python_item(evidence.dtype, wrong[0].actual),
                               python_item(evidence.dtype, wrong[0].expected), evidence.sample_note(wrong.size()))};
  }
  // A few low-precision values that were selected for being wrong are proportional by chance too often.
  const bool coarse = evidence.mismatch.expected_digits <= 4 && evidence.mismatch.wrong < evidence.mismatch.count;
  if (distinct < 3 || count_distinct(wrong, &Element::actual) < 3 || (coarse && wrong.size() < 8)) {
    return std::nullopt;
  }
  if (std::optional<Pattern> pattern = fit(wrong, true, evidence)) {
    return pattern;
  }
  // Rounding may have made other elements wrong too. The large errors are fitted alone if they are well above it.
  const auto clear = std::ranges::count_if(large, [&](const Element& element) {
    return error_of(element) > 3 * evidence.noise * evidence.scale_of(element);
  });
  const bool mixed = large.size() >= 24 && large.size() < wrong.size() && 2 * clear > std::ssize(large);
  return mixed ? fit(large, false, evidence) : std::nullopt;
}

}  // namespace rankwise::tensor
