#include "check/judge/reported_numbers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "check/align/tuning.hpp"
#include "check/noise/noise.hpp"
#include "check/trace/facts.hpp"

namespace rankwise::check {
namespace {

/// The iteration, the source line and the place in it.
using ReadPlace = std::tuple<int, std::string, int>;

/// What one rank has read at one place.
struct Reads {
  std::vector<double> values;
  std::vector<bool> is_reduced;
  bool are_complete = true;

  [[nodiscard]] double total() const { return std::accumulate(values.begin(), values.end(), 0.0); }
  [[nodiscard]] double mean() const { return total() / static_cast<double>(values.size()); }
};

std::map<ReadPlace, Reads> reads_of(const RankLog& log) {
  std::map<ReadPlace, Reads> all;
  for (const NumberEvent& number : log.numbers) {
    Reads& reads = all[{number.iteration, number.source, number.column}];
    std::ranges::copy(number.values, std::back_inserter(reads.values));
    reads.is_reduced.resize(reads.values.size(), number.reduced);
    reads.are_complete &= !number.values.empty() && std::isfinite(reads.values.back());
  }
  return all;
}

/// One process's reads at one place, and each rank's.
using PlaceReads = std::pair<Reads, std::map<int, Reads>>;

void drop(Reads& from, std::ptrdiff_t at) {
  from.values.erase(from.values.begin() + at);
  from.is_reduced.erase(from.is_reduced.begin() + at);
}

/// The source line and the place in it.
using ReadSite = std::pair<std::string, int>;

std::vector<Reads> reads_at(const ReadPlace& place, const std::vector<std::map<ReadPlace, Reads>>& repeats) {
  std::vector<Reads> found;
  std::ranges::transform(repeats, std::back_inserter(found),
                         [&](const auto& repeat) { return repeat.contains(place) ? repeat.at(place) : Reads{}; });
  return found;
}

// Each value's largest relative change in a repeat. Empty unless every repeat has read as many.
std::vector<double> changes_of(const Reads& expected, const std::vector<Reads>& repeats) {
  std::vector<double> changes(repeats.empty() ? 0 : expected.values.size());
  for (const Reads& repeat : repeats) {
    if (repeat.values.size() != changes.size()) {
      return {};
    }
    for (size_t i = 0; i < changes.size(); ++i) {
      const double value = expected.values[i];
      changes[i] = std::max(changes[i], ratio_to(std::abs(repeat.values[i] - value), std::abs(value)));
    }
  }
  return changes;
}

// One of many steps takes the same time twice by chance, so a value is judged by the first few reads at its site too.
// Later ones would not do, since rounding grows.
std::map<ReadSite, std::set<size_t>> find_times(const std::map<ReadPlace, std::vector<double>>& all_changes,
                                                double unsteady) {
  std::map<ReadSite, std::set<size_t>> times;
  std::map<ReadSite, int> turns;
  for (const auto& [place, changes] : all_changes) {
    const ReadSite site{std::get<1>(place), std::get<2>(place)};
    if (turns[site]++ >= tuning::kReadsThatShowATime) {
      continue;
    }
    for (size_t i = 0; i < changes.size(); ++i) {
      if (changes[i] > unsteady) {
        times[site].insert(i);
      }
    }
  }
  return times;
}

// A logger also reduces times, which change in every repeat. If the learning rate follows the number of ranks, it may
// be any fraction that no repeat changes.
void drop_times_and_rates(PlaceReads& reads, std::vector<Reads>& repeats, const std::vector<double>& changes,
                          const std::set<size_t>& times, double unsteady, bool has_other_rates) {
  auto& [expected, ranks] = reads;
  if (expected.values.size() == 1 && times.contains(0)) {
    expected = {};
    return;
  }
  const auto has_as_many = [&](const auto& rank) { return rank.second.values.size() == expected.values.size(); };
  if (changes.size() < 2 || !std::ranges::all_of(ranks, has_as_many)) {
    return;
  }
  for (auto i = std::ssize(changes); i-- > 0;) {
    const double value = expected.values[i];
    if (times.contains(i) || changes[i] > unsteady ||
        (has_other_rates && changes[i] == 0 && value != std::round(value))) {
      drop(expected, i);
      std::ranges::for_each(ranks, [&](auto& rank) { drop(rank.second, i); });
      std::ranges::for_each(repeats, [&](Reads& repeat) { drop(repeat, i); });
    }
  }
}

// Drops the fractions that every rank has read too, since the ranks may read them in another order.
PlaceReads without_equal_values(PlaceReads reads, double tolerance) {
  auto& [expected, ranks] = reads;
  const auto has_as_many = [&](const auto& rank) { return rank.second.values.size() == expected.values.size(); };
  const bool is_short = expected.values.size() <= tuning::kMaxReorderedReads;
  for (auto i = is_short && std::ranges::all_of(ranks, has_as_many) ? std::ssize(expected.values) : 0; i-- > 0;) {
    const double value = expected.values[i];
    const auto place_in = [&](const Reads& own) {
      const auto is_equal = [&](double other) { return std::abs(other - value) <= tolerance * std::abs(value); };
      return std::ranges::find_if(own.values, is_equal) - own.values.begin();
    };
    const auto has_it = [&](const auto& rank) { return place_in(rank.second) < std::ssize(rank.second.values); };
    if (value != std::round(value) && std::ranges::all_of(ranks, has_it)) {
      drop(expected, i);
      std::ranges::for_each(ranks, [&](auto& rank) { drop(rank.second, place_in(rank.second)); });
    }
  }
  return reads;
}

// A logger reads all its numbers in one line. The reduced ones must not be lost among those that are a rank's own.
std::vector<PlaceReads> split_by_reduction(const PlaceReads& reads) {
  const auto& [expected, ranks] = reads;
  const std::vector<bool>& is_reduced = ranks.begin()->second.is_reduced;
  const auto has_same_turns = [&](const auto& rank) { return rank.second.is_reduced == is_reduced; };
  if (is_reduced.size() != expected.values.size() || !std::ranges::all_of(ranks, has_same_turns)) {
    return {reads};
  }
  std::vector<PlaceReads> parts(2);
  for (size_t i = 0; i < is_reduced.size(); ++i) {
    auto& [own, of_ranks] = parts[is_reduced[i] ? 0 : 1];
    own.values.push_back(expected.values[i]);
    for (const auto& [rank, all] : ranks) {
      of_ranks[rank].values.push_back(all.values[i]);
    }
  }
  std::erase_if(parts, [](const PlaceReads& part) { return part.second.empty(); });
  return parts;
}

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
    return common_multiple() || is_like_own_statistic(values) || spans(totals, expected_.total()) ||
           (!is_vector && spans(values, expected_.mean())) ||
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
  // A rank's own standard deviation or correlation is near that of all samples, but need not lie on either side of it.
  [[nodiscard]] bool is_like_own_statistic(const std::vector<double>& values) const {
    const auto [low, high] = std::ranges::minmax(values);
    const double mean = expected_.mean();
    return !are_alike() && std::ranges::any_of(values, [](double value) { return value != std::round(value); }) &&
           std::max(low - mean, mean - high) <= std::max(high - low, tuning::kOwnStatisticError * std::abs(mean));
  }

  [[nodiscard]] bool has(const std::vector<double>& values, double expected) const {
    return std::ranges::any_of(values, [&](double value) { return is_near(value, expected); });
  }

  // One reduction may carry both means and counts, and in an order of its own.
  [[nodiscard]] bool is_right_or_multiple(double count) const {
    return first().values.size() == expected_.values.size() && std::ranges::all_of(expected_.values, [&](double each) {
             return has(first().values, each) || has(first().values, each * count);
           });
  }

  const Reads& expected_;
  std::map<int, Reads> ranks_;
  double tolerance_;
  std::vector<double> counts_;
};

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
  const Misprints misprints(printed, counts);
  const std::map<ReadPlace, Reads> of_reference = reads_of(comparison.reference->ranks.front());
  std::map<ReadPlace, std::vector<double>> changes;
  for (const auto& [place, expected] : of_reference) {
    changes[place] = changes_of(expected, reads_at(place, of_repeats));
  }
  std::map<ReadSite, std::set<size_t>> times = find_times(changes, tuning::unsteady_number(precision));
  std::map<ReadSite, ValueRange> ranges;
  std::vector<report::Finding> warnings;
  for (const auto& [place, expected] : of_reference) {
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
        (static_cast<double>(reading_groups.size()) < group_count &&
         std::ranges::count(ranks.begin()->second.is_reduced, false) > 0) ||
        std::ranges::count(warnings, source, &report::Finding::source) > 0) {
      continue;
    }
    std::vector<Reads> repeated = reads_at(place, of_repeats);
    PlaceReads steady{expected, ranks};
    drop_times_and_rates(steady, repeated, changes.at(place), times[{source, column}],
                         tuning::unsteady_number(precision), comparison.has_fact(facts::kLearningRate));
    double tolerance = tuning::number_tolerance(precision);
    for (const Reads& repeat : repeated) {
      const double change = std::abs(repeat.total() - steady.first.total());
      tolerance = std::max(tolerance, tuning::margin(precision) * ratio_to(change, std::abs(steady.first.total())));
    }
    if (steady.first.values.empty() || tolerance >= tuning::kMaxSensitivity) {
      continue;
    }
    const PlaceReads rest = without_equal_values(steady, tolerance);
    bool is_any_shared = rest.first.values.size() < steady.first.values.size();
    std::string summary;
    for (const auto& [own, others] : split_by_reduction(rest)) {
      const ReadComparison reads(own, others, tolerance, counts);
      summary = summary.empty() && !reads.is_explained() ? reads.describe() : summary;
      is_any_shared |= reads.common_multiple().has_value();
    }
    if (summary.empty() && is_any_shared) {
      summary = misprints.find(ranges[{source, column}].widen(steady.first.values, tolerance));
    }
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
