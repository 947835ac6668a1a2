#include "check/judge/printed_numbers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <map>

#include "base/lowercase.hpp"
#include "check/align/tuning.hpp"

namespace rankwise::check {
namespace {

struct PrintedNumber {
  double value;
  double precision;  ///< Half the unit of its last digit.
};

/// By label: the letters between the number and the one before it in its line. In the order of the text.
using PrintedNumbers = std::map<std::string, std::vector<PrintedNumber>>;

// Those that have a decimal point and at least three digits, without their signs.
PrintedNumbers numbers_in(const std::string& text) {
  PrintedNumbers numbers;
  std::string label;
  for (const char* at = text.data(); at < text.data() + text.size();) {
    if (*at < '0' || *at > '9') {
      label = *at == '\n' ? "" : label + std::string(std::isalpha(static_cast<unsigned char>(*at)) != 0 ? 1 : 0, *at);
      label.erase(0, label.size() - std::min(label.size(), tuning::kLabelLength));
      ++at;
      continue;
    }
    double value = 0;
    const std::string_view word(at, std::from_chars(at, text.data() + text.size(), value).ptr);
    const std::string_view mantissa = word.substr(0, word.find_first_of("eE"));
    const auto digits =
        std::ranges::count_if(mantissa.substr(std::min(mantissa.find_first_not_of("0."), mantissa.size())),
                              [](char letter) { return letter != '.'; });
    if (digits >= 3 && word.find('.') != word.npos && value > 0) {
      numbers[label].push_back(
          {value, std::pow(10, std::floor(std::log10(value)) - static_cast<double>(digits - 1)) / 2});
    }
    label.clear();
    at += word.size();
  }
  return numbers;
}

bool has_multiple(const std::vector<PrintedNumber>& numbers, const PrintedNumber& number, double factor) {
  return std::ranges::any_of(numbers, [&](const PrintedNumber& other) {
    const double slack = number.precision + (tuning::kPrintedError * number.value);
    return std::abs(other.value - (factor * number.value)) <= other.precision + (factor * slack);
  });
}

// Many programs scale it with the number of ranks.
bool is_learning_rate(const std::string& label) {
  const std::string lower = base::lowercase(label);
  return lower.ends_with("lr") || lower.ends_with("learningrate");
}

}  // namespace

const ValueRange& ValueRange::widen(const std::vector<double>& values, double tolerance) {
  for (const double value : values) {
    low = std::min(low, std::abs(value) * (1 - tolerance));
    high = std::max(high, std::abs(value) * (1 + tolerance));
  }
  return *this;
}

// Among many numbers some are multiples by chance. So a label's first number must have one, and so must half of
// those that follow, while the ranks print fewer as they are.
Misprints::Misprints(const PrintedText& printed, const std::vector<double>& counts) {
  PrintedNumbers of_ranks = numbers_in(printed.actual);
  for (auto [label, numbers] : numbers_in(printed.reference)) {
    numbers.resize(std::min(numbers.size(), tuning::kPrintedNumbersCompared));
    const auto share_with = [&](double factor) {
      const auto has = [&](const PrintedNumber& number) { return has_multiple(of_ranks[label], number, factor); };
      return static_cast<double>(std::ranges::count_if(numbers, has)) / static_cast<double>(numbers.size());
    };
    for (const double count : share_with(1) < 0.5 && !is_learning_rate(label) ? counts : std::vector<double>{}) {
      for (const double factor : {count, 1 / count}) {
        if (count > 1 && has_multiple(of_ranks[label], numbers[0], factor) && share_with(factor) >= 0.5) {
          misprints_.push_back({numbers[0].value, numbers[0].precision, factor});
        }
      }
    }
  }
}

std::string Misprints::find(const ValueRange& range) const {
  for (const auto& [expected, precision, factor] : misprints_) {
    if (range.low - precision <= expected && expected <= range.high + precision) {
      return fmt::format("one process prints {:.6g}, and the ranks {:.6g}: {}", expected, expected * factor,
                         factor > 1 ? "it is summed over them, not averaged" : "it is divided by their number twice");
    }
  }
  return "";
}

}  // namespace rankwise::check
