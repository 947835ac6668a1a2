#include "check/judge/reported_numbers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <numeric>

#include "check/align/tuning.hpp"
#include "check/noise/noise.hpp"

namespace rankwise::check {
namespace {

/// The iteration, the source line and the place in it.
using ReadPlace = std::tuple<int, std::string, int>;

/// What one rank has read at one place.
struct Reads {
  std::vector<double> values;
  bool are_reduced = true;
  bool are_complete = true;

  [[nodiscard]] double total() const { return std::accumulate(values.begin(), values.end(), 0.0); }
  [[nodiscard]] double mean() const { return total() / static_cast<double>(values.size()); }
};

std::map<ReadPlace, Reads> reads_of(const RankLog& log) {
  std::map<ReadPlace, Reads> all;
  for (const NumberEvent& number : log.numbers) {
    Reads& reads = all[{number.iteration, number.source, number.column}];
    std::ranges::copy(number.values, std::back_inserter(reads.values));
    reads.are_reduced &= number.reduced;
    reads.are_complete &= !number.values.empty() && std::isfinite(reads.values.back());
  }
  return all;
}

/// The decimal numbers in a text that have at least three digits, each with half the unit of its last.
class PrintedNumbers {
 public:
  explicit PrintedNumbers(const std::string& text) {
    constexpr const char* kDigits = "0123456789";
    for (size_t at = text.find_first_of(kDigits); at != text.npos; at = text.find_first_of(kDigits, at)) {
      double value = 0;
      const size_t end = std::from_chars(&text[at], text.data() + text.size(), value).ptr - text.data();
      const std::string_view word = std::string_view(text).substr(at, end - at);
      const std::string_view mantissa = word.substr(0, word.find_first_of("eE"));
      const auto digits =
          std::ranges::count_if(mantissa.substr(std::min(mantissa.find_first_not_of("0."), mantissa.size())),
                                [](char letter) { return letter != '.'; });
      if (digits >= 3 && word.find('.') != word.npos) {
        numbers_.emplace_back(value, std::pow(10, std::floor(std::log10(value)) - static_cast<double>(digits - 1)) / 2);
      }
      at = std::max(end, at + 1);
    }
  }

  [[nodiscard]] bool has(double value, double tolerance) const {
    return std::ranges::any_of(numbers_, [&](const auto& number) {
      return std::abs(number.first - std::abs(value)) <= number.second + tolerance;
    });
  }

 private:
  std::vector<std::pair<double, double>> numbers_;
};

/// The reads of all ranks at one place, beside those of one process.
class ReadComparison {
 public:
  ReadComparison(const Reads& expected, std::map<int, Reads> ranks, double tolerance, std::vector<double> counts)
      : expected_(expected), ranks_(std::move(ranks)), tolerance_(tolerance), counts_(std::move(counts)) {}

  [[nodiscard]] bool is_near(double value, double expected) const {
    return std::abs(value - expected) <= tolerance_ * std::abs(expected);
  }

  [[nodiscard]] bool are_alike() const {
    return std::ranges::all_of(ranks_, [&](const auto& rank) { return rank.second.values == first().values; });
  }

  /// 1, or the number of ranks if what they read is the sum of their means, which the program has yet to divide.
  [[nodiscard]] std::optional<double> common_multiple() const {
    for (const double count : counts_) {
      if (are_alike() && (is_near(first().total() / count, expected_.total()) ||
                          is_near(first().mean() / count, expected_.mean()) || is_right_or_multiple(count))) {
        return count;
      }
    }
    return std::nullopt;
  }

  /// A mean with any weights lies between the ranks' values. Shards' norms add up in squares.
  [[nodiscard]] bool is_explained() const {
    std::vector<double> totals;
    std::vector<double> values;
    double squares = 0;
    for (const auto& [rank, reads] : ranks_) {
      totals.push_back(reads.total());
      std::ranges::copy(reads.values, std::back_inserter(values));
      squares += std::inner_product(reads.values.begin(), reads.values.end(), reads.values.begin(), 0.0);
    }
    const auto spans = [&](const std::vector<double>& list, double value) {
      const auto [low, high] = std::ranges::minmax(list);
      return (low <= value && value <= high) || is_near(low, value) || is_near(high, value);
    };
    const std::vector<double>& own = expected_.values;
    const bool is_vector = are_alike() && first().values.size() == own.size();
    return common_multiple() || spans(totals, expected_.total()) || (!is_vector && spans(values, expected_.mean())) ||
           is_near(std::accumulate(totals.begin(), totals.end(), 0.0), expected_.total()) ||
           is_near(std::sqrt(squares), std::sqrt(std::inner_product(own.begin(), own.end(), own.begin(), 0.0)));
  }

  [[nodiscard]] const Reads& first() const { return ranks_.begin()->second; }

  [[nodiscard]] std::string describe() const {
    size_t at = 0;
    while (at + 1 < std::min(first().values.size(), expected_.values.size()) &&
           is_near(first().values[at], expected_.values[at])) {
      ++at;
    }
    const std::string own = fmt::format("one process reads {:.6g}", expected_.values[at]);
    if (are_alike()) {
      return fmt::format("{}, and {} {:.6g}", own, ranks_.size() > 1 ? "the ranks" : "the rank", first().values[at]);
    }
    const auto& [last, reads] = *ranks_.rbegin();
    return fmt::format("{}, rank {} {:.6g} and rank {} {:.6g}; neither the ranks' mean nor their sum is that", own,
                       ranks_.begin()->first, first().values[at], last,
                       reads.values[std::min(at, reads.values.size() - 1)]);
  }

 private:
  // One reduction may carry both means and counts.
  [[nodiscard]] bool is_right_or_multiple(double count) const {
    return std::ranges::equal(first().values, expected_.values, [&](double value, double expected) {
      return is_near(value, expected) || is_near(value / count, expected);
    });
  }

  const Reads& expected_;
  std::map<int, Reads> ranks_;
  double tolerance_;
  std::vector<double> counts_;
};

// A number that is right when it is read may still be divided once too often, or not at all, before it is printed.
std::string describe_misprint(double expected, double tolerance, const std::vector<double>& counts,
                              const PrintedNumbers& of_reference, const PrintedNumbers& of_ranks) {
  const double slack = tolerance * std::abs(expected);
  if (!of_reference.has(expected, 0) || of_ranks.has(expected, slack)) {
    return "";
  }
  for (const double count : counts) {
    for (const double factor : {count, 1 / count}) {
      if (count > 1 && of_ranks.has(expected * factor, slack * factor) &&
          !of_reference.has(expected * factor, slack * factor)) {
        return fmt::format("one process prints {:.6g}, and the ranks {:.6g}: {}", expected, expected * factor,
                           factor > 1 ? "it is summed over them, not averaged" : "it is divided by their number twice");
      }
    }
  }
  return "";
}

}  // namespace

std::vector<report::Finding> find_wrong_numbers(const Comparison& comparison, const std::vector<const Run*>& repeats,
                                                const PrintedText& printed) {
  const Run& actual = *comparison.actual;
  const std::vector<int> groups = actual.data_groups();
  const double group_count = std::ranges::max(groups) + 1;
  const std::vector<double> counts{1, group_count, static_cast<double>(actual.world)};
  const tensor::DType precision = precision_of(*comparison.reference);
  std::vector<std::map<ReadPlace, Reads>> of_ranks;
  std::vector<std::map<ReadPlace, Reads>> of_repeats;
  std::ranges::transform(actual.ranks, std::back_inserter(of_ranks), reads_of);
  std::ranges::for_each(repeats, [&](const Run* run) { of_repeats.push_back(reads_of(run->ranks.front())); });
  const PrintedNumbers printed_alone(printed.reference);
  const PrintedNumbers printed_by_ranks(printed.actual);
  std::vector<report::Finding> warnings;
  for (const auto& [place, expected] : reads_of(comparison.reference->ranks.front())) {
    const auto& [iteration, source, column] = place;
    std::map<int, Reads> ranks;
    std::set<int> reading_groups;
    for (size_t i = 0; i < of_ranks.size(); ++i) {
      if (const auto found = of_ranks[i].find(place); found != of_ranks[i].end() && found->second.are_complete) {
        ranks[actual.ranks[i].rank] = found->second;
        reading_groups.insert(groups[i]);
      }
    }
    // A rank that reads alone may only be logging its own share, unless it has first asked the others for theirs.
    if (ranks.empty() || !expected.are_complete || comparison.unmatched_iterations.contains(iteration) ||
        iteration >= comparison.iterations + (comparison.has_later_calls ? 1 : 0) ||
        (static_cast<double>(reading_groups.size()) < group_count && !ranks.begin()->second.are_reduced) ||
        std::ranges::count(warnings, source, &report::Finding::source) > 0) {
      continue;
    }
    double tolerance = tuning::number_tolerance(precision);
    for (const auto& repeat : of_repeats) {
      const auto found = repeat.find(place);
      const double change = found == repeat.end() ? HUGE_VAL : std::abs(found->second.total() - expected.total());
      tolerance = std::max(tolerance, tuning::margin(precision) * ratio_to(change, std::abs(expected.total())));
    }
    const ReadComparison reads(expected, ranks, tolerance, counts);
    const std::string summary =
        tolerance >= tuning::kMaxSensitivity ? ""
        : !reads.is_explained()              ? reads.describe()
        : reads.common_multiple() && expected.values.size() == 1
            ? describe_misprint(expected.values[0], tolerance, counts, printed_alone, printed_by_ranks)
            : "";
    if (!summary.empty()) {
      report::Finding& warning = warnings.emplace_back(report::Finding{
          .cause = Cause::kReported,
          .step = comparison.step_of(iteration),
          .name = "the number at " + source,
          .summary = summary,
          .source = source,
          .details = {{"advice",
                       "reduce sums and counts over all ranks and microbatches, without a sampler's padding, and "
                       "divide last"}}});
      std::ranges::for_each(ranks, [&](const auto& rank) { warning.ranks.push_back(rank.first); });
    }
  }
  return warnings;
}

}  // namespace rankwise::check
