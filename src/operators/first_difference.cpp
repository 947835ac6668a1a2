#include "operators/first_difference.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>

namespace rankwise::operators {
namespace {

/// The module, the operator, the source line, and how often those three have come before in the pass.
using Key = std::tuple<std::string, std::string, std::string, int>;

/// The sums of a run, over its ranks and passes, so that they do not depend on how samples and features are divided.
struct Totals {
  explicit Totals(const std::vector<ProcessLog>& logs) {
    for (const ProcessLog& log : logs) {
      std::map<std::pair<int, Key>, int> seen;
      std::vector<Key>& own = keys.emplace_back();
      for (const TracedResult& result : log.results) {
        const int earlier = seen[{result.pass, {result.module, result.name, result.source, 0}}]++;
        TracedResult& total = sums[own.emplace_back(result.module, result.name, result.source, earlier)];
        total.count += result.count;
        total.non_finite += result.non_finite;
        total.sum += result.sum;
        total.magnitudes += result.magnitudes;
        total.squares += result.squares;
        total.fourth_powers += result.fourth_powers;
        total.unit = std::max(total.unit, result.unit);
      }
    }
  }

  std::map<Key, TracedResult> sums;
  std::vector<std::vector<Key>> keys;  ///< Of each result of each log.
};

// The ranks may hold each element several times, or with `may_be_partial`, parts that add up to it.
bool agrees(const TracedResult& actual, const TracedResult& reference, double tolerance, bool may_be_partial) {
  if (reference.count == 0 || actual.count == 0) {
    return reference.count == actual.count;
  }
  const double copies = actual.count / reference.count;
  const double unit = std::max(actual.unit, reference.unit);
  const auto has_sum = [&](double factor) {
    return std::abs((actual.sum / factor) - reference.sum) <=
           (tolerance * std::sqrt(reference.squares)) + (unit * reference.magnitudes);
  };
  const bool has_squares = std::abs((actual.squares / copies) - reference.squares) <=
                           2 * ((tolerance * std::sqrt(reference.fourth_powers)) + (unit * reference.squares));
  if (has_sum(copies) && has_squares && std::abs((actual.non_finite / copies) - reference.non_finite) < 0.5) {
    return true;
  }
  return may_be_partial && copies > 1 && copies == std::round(copies) && has_sum(1);
}

}  // namespace

bool is_within(const std::string& module, const std::string& outer) {
  return outer.empty() || module == outer || module.starts_with(outer + ".");
}

std::optional<TracedResult> first_difference(const std::vector<ProcessLog>& reference,
                                             const std::vector<ProcessLog>& actual, const std::string& module,
                                             double tolerance) {
  const Totals expected(reference);
  const Totals totals(actual);
  const auto is_inside = [&](const TracedResult& result) { return is_within(result.module, module); };
  const auto log = std::ranges::find_if(
      actual, [&](const ProcessLog& each) { return std::ranges::any_of(each.results, is_inside); });
  if (log == actual.end() || expected.sums.empty()) {
    return std::nullopt;
  }
  const std::vector<TracedResult>& results = log->results;
  const std::vector<Key>& keys = totals.keys[log - actual.begin()];
  // The two runs may reach one value by different operators.
  const auto differs = [&](int number) {
    return std::ranges::none_of(expected.sums, [&](const auto& entry) {
      return std::get<0>(entry.first) == results[number].module &&
             agrees(totals.sums.at(keys[number]), entry.second, tolerance, entry.first == keys[number]);
    });
  };
  // The last result of the module's first pass.
  const int pass = std::ranges::find_if(results, is_inside)->pass;
  int first = static_cast<int>(results.rend() - std::find_if(results.rbegin(), results.rend(),
                                                             [&](const TracedResult& each) {
                                                               return each.pass == pass && is_inside(each);
                                                             })) -
              1;
  if (!differs(first)) {
    return std::nullopt;
  }
  for (std::set<int> pending{first}; !pending.empty(); pending.erase(std::prev(pending.end()))) {
    first = *pending.rbegin();
    std::ranges::copy_if(results[first].inputs, std::inserter(pending, pending.end()), differs);
  }
  // A result that the reference has no counterpart of may be a step on another way to the same value.
  const bool has_counterpart =
      expected.sums.contains(keys[first]) || std::ranges::all_of(expected.sums | std::views::keys, [&](const Key& key) {
        return std::get<0>(key) != results[first].module || totals.sums.contains(key);
      });
  // The outputs of earlier modules were right, so only this module's code can be at fault, or that which calls it.
  const bool is_near = is_inside(results[first]) || is_within(module, results[first].module);
  return has_counterpart && is_near ? std::optional(results[first]) : std::nullopt;
}

}  // namespace rankwise::operators
