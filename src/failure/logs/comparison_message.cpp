#include "failure/logs/comparison_message.hpp"

#include <fmt/format.h>
#include <re2/re2.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "report/describe.hpp"

namespace rankwise::failure {
namespace {

using Figure = std::optional<double>;

struct Figures {
  Figure wrong;
  Figure total;
  Figure absolute;  // The greatest difference.
  Figure relative;
  Figure atol;
  Figure rtol;
  bool has_non_finite = false;
};

struct Precision {
  const char* dtype;
  double rtol;
  double atol;
  bool is_half;
};

// The defaults of torch.testing.assert_close.
constexpr std::array<Precision, 4> kPrecisions{{{"float16", 1e-3, 1e-5, true},
                                                {"bfloat16", 1.6e-2, 1e-5, true},
                                                {"float32", 1.3e-6, 1e-5, false},
                                                {"float64", 1e-7, 1e-7, false}}};

// The number captured by the first pattern that matches. In each pattern, # stands for the number.
Figure figure(const std::string& message, std::initializer_list<std::string> patterns) {
  for (std::string pattern : patterns) {
    pattern.replace(pattern.find('#'), 1, R"((-?(?:nan|inf|\d+\.?\d*(?:e[-+]?\d+)?)))");
    if (std::string text; RE2::PartialMatch(message, RE2(pattern), &text)) {
      return std::strtod(text.c_str(), nullptr);
    }
  }
  return std::nullopt;
}

Figures read_figures(const std::string& message) {
  Figures figures{
      .wrong = figure(message, {"Mismatched elements: # /", R"(found # element\(s\))", "Found # different element"}),
      .total = figure(message, {R"(Mismatched elements: \d+ / #)", R"(element\(s\) \(out of #)"}),
      .absolute = figure(message, {"[Aa]bsolute difference(?: among violations)?: #",
                                   "greatest difference (?:was|of) #", "gives a difference of #"}),
      .relative = figure(message, {"[Rr]elative difference(?: among violations)?: #"}),
      .atol = figure(message, {R"([Aa]bsolute difference.*?\(up to # allowed)", "atol=#"}),
      .rtol = figure(message, {R"([Rr]elative difference.*?\(up to # allowed)", "rtol=#"})};
  if (const Figure expected = figure(message, {R"( vs\. #\))"}); expected && figures.absolute && !figures.relative) {
    figures.relative = *figures.absolute / std::abs(*expected);
  }
  figures.has_non_finite = (figures.absolute && !std::isfinite(*figures.absolute)) ||
                           figure(message, {"including # nan comparisons"}).value_or(0) > 0 ||
                           RE2::PartialMatch(message, "(?:nan|inf) location mismatch");
  return figures;
}

const Precision* precision_of(const Figures& figures) {
  const auto is_used = [&](const Precision& each) { return figures.rtol == each.rtol && figures.atol == each.atol; };
  const auto found = std::ranges::find_if(kPrecisions, is_used);
  return found == kPrecisions.end() ? nullptr : &*found;
}

std::string describe_figures(const Figures& figures) {
  std::string text = "the values differ";
  if (figures.wrong && figures.total > 0) {
    text = fmt::format("{:.0f} of {:.0f} elements ({:.1f}%) differ", *figures.wrong, *figures.total,
                       100 * *figures.wrong / *figures.total);
  }
  if (figures.absolute && std::isfinite(*figures.absolute) && *figures.absolute > 0) {
    text += fmt::format(", by up to {:.3g}", *figures.absolute);
    if (figures.atol > 0) {
      text += fmt::format(" ({} times atol)", report::describe_number(*figures.absolute / *figures.atol));
    }
    if (figures.relative && std::isfinite(*figures.relative)) {
      text += fmt::format(" and {} of a value", report::describe_number(*figures.relative));
    }
  }
  if (const Precision* precision = precision_of(figures)) {
    text += fmt::format("; rtol {} is the default for {}", *figures.rtol, precision->dtype);
  }
  return text;
}

// "1/2", if exactly that fraction of the elements is wrong. Small tensors are left out, since any count fits some
// fraction of them.
std::string fraction_of(const Figures& figures) {
  constexpr double kFewest = 4;
  for (const int parts : {2, 3, 4, 6, 8, 16}) {
    const double part = figures.total.value_or(0) / parts;
    if (part >= kFewest && part == std::floor(part) && figures.wrong > 0 && figures.wrong < figures.total &&
        std::fmod(*figures.wrong, part) == 0) {
      return fmt::format("{:.0f}/{}", *figures.wrong / part, parts);
    }
  }
  return "";
}

std::string describe_fault(const Figures& figures) {
  if (const std::string fraction = fraction_of(figures); !fraction.empty()) {
    return fmt::format(
        "a fault, very likely: the error is far beyond rounding, and exactly {} of the elements are wrong, which is "
        "the size of whole shards. The message does not show whether they lie together",
        fraction);
  }
  const char* lead = "a fault, very likely: the error is far beyond rounding";
  // Twice the expected values and zeros are equally far from them.
  if (figures.relative && std::abs(*figures.relative - 1) < 1e-3) {
    return fmt::format(
        "{}. The largest error is the expected value itself, as when the result is all zeros or was never written",
        lead);
  }
  for (int factor = 2; factor <= 8 && figures.wrong == figures.total && figures.relative; ++factor) {
    for (const double relative : {factor - 1.0, 1 - 1.0 / factor}) {
      if (std::abs(*figures.relative / relative - 1) < 1e-3) {
        return fmt::format("{}. It would fit a factor of {}, such as a sum over ranks in place of a mean", lead,
                           factor);
      }
    }
  }
  return lead;
}

std::string interpret(const Figures& figures) {
  const Precision* precision = precision_of(figures);
  const bool is_half = precision != nullptr && precision->is_half;
  const double absolute = *figures.absolute;
  const double relative = figures.relative.value_or(INFINITY);
  const double atol = figures.atol.value_or(0);
  const double rtol = figures.rtol.value_or(0);
  // Tolerances that a test chose say little of its dtype, and may be loose already.
  const bool is_small = precision != nullptr ? absolute <= 10 * atol || relative <= (is_half ? 4 : 10) * rtol
                                             : relative <= 1e-5 || (absolute <= 1e-4 && absolute <= 10 * atol);
  if (is_small) {
    return "rounding, probably: a changed order of summation moves values this much. The log cannot prove it";
  }
  const bool is_large = precision != nullptr && !is_half ? absolute > 1000 * atol && relative > 1000 * rtol
                                                         : absolute >= std::max(0.25, 10 * atol) && relative >= 0.25;
  if (is_large) {
    return describe_fault(figures);
  }
  return fmt::format("the log cannot tell rounding from a fault: {} can build up to this much, and so can a small bug",
                     precision != nullptr ? fmt::format("rounding in {}", precision->dtype) : "rounding");
}

}  // namespace

ComparisonMessage read_comparison_message(const std::string& message) {
  const Figures figures = read_figures(message);
  ComparisonMessage comparison;
  if (figures.wrong || figures.absolute) {
    comparison.details.push_back({"figures", describe_figures(figures)});
  }
  const bool is_within =
      figures.wrong && figures.absolute && (*figures.absolute == 0 || figures.atol > 2 * *figures.absolute);
  std::string suggestion;
  std::string next =
      "pytest --rankwise-explain runs the test again, and tells rounding from a faulty operator, collective or race; "
      "rankwise ops PROGRAM finds a faulty operator; rankwise check names the first tensor that is wrong";
  if (std::string diagnosis; RE2::PartialMatch(message, R"((?m)^cause +(\w+: .*))", &diagnosis)) {
    suggestion = diagnosis + " (from rankwise.assert_close, which saw the tensors)";
    next = "rankwise ops PROGRAM finds a faulty operator; rankwise check names the first tensor that is wrong";
  } else if (figures.has_non_finite) {
    suggestion = "a fault or an overflow, surely not rounding: one side holds NaN or an infinity";
  } else if (figures.wrong == 0 || is_within) {
    comparison.contradicts_itself = true;
    suggestion =
        "a race, very likely: the comparison failed, and then found no difference that would fail it. So the "
        "tensor changed while it was compared, as when a transfer or another stream is still writing it";
    next =
        "wait for the transfer or synchronize the stream before comparing; rankwise run --watch finds reads "
        "that come before a collective's wait";
  } else if (!figures.absolute) {
    suggestion = "the log cannot tell rounding from a fault: the message gives no size";
  } else if (!figures.total && !figures.rtol && *figures.absolute == std::floor(*figures.absolute)) {
    suggestion = "not rounding: whole numbers differ";
  } else {
    suggestion = interpret(figures);
  }
  comparison.details.push_back({"suggests", suggestion});
  comparison.details.push_back({"next", next});
  return comparison;
}

}  // namespace rankwise::failure
