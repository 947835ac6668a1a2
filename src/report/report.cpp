#include "report/report.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>
#include <span>

#include "base/describe_count.hpp"

namespace rankwise::report {

OperatorRow& OperatorRow::operator+=(const OperatorRow& other) {
  calls += other.calls;
  judged += other.judged;
  wrong += other.wrong;
  unrepeatable += other.unrepeatable;
  worst = std::max(worst, other.worst);
  return *this;
}

void remove_repeats(std::vector<Unchecked>& items) {
  std::set<std::pair<std::string, std::string>> seen;
  std::erase_if(items, [&](const Unchecked& item) { return !seen.emplace(item.name, item.why).second; });
}

void name_the_others(const std::vector<std::string>& names, Finding& finding) {
  constexpr size_t kNamed = 4;
  if (const size_t shown = std::min(names.size(), kNamed); shown > 1) {
    finding.details.push_back(
        {"with it", fmt::format("{}{}", fmt::join(std::span(names).subspan(1, shown - 1), ", "),
                                shown < names.size() ? fmt::format(" and {} more", names.size() - shown) : "")});
  }
}

const char* to_string(Verdict verdict) {
  constexpr std::array kNames{"identical", "rounding", "close",        "mismatch",
                              "ok",        "failed",   "inconclusive", "consistent"};
  return kNames.at(static_cast<size_t>(verdict));
}

const char* to_string(Phase phase) {
  constexpr std::array kNames{"init", "input", "forward", "loss", "backward", "update", "state", "save"};
  return kNames.at(static_cast<size_t>(phase));
}

const char* to_string(Basis basis) {
  constexpr std::array kNames{"reference", "repeat", "rules"};
  return kNames.at(static_cast<size_t>(basis));
}

std::string_view to_string(Cause cause) {
  // clang-format off
  constexpr std::array kNames{"",
      "non_finite", "unreduced", "replicas", "stale", "precision", "scale", "offset", "zeros", "transpose",
      "permutation", "shard", "rounding", "values", "weighting",
      "collective", "transport", "race", "nondeterminism", "compiler", "operator", "independent",
      "data", "same_draws", "uninitialised", "uncleared", "recompute", "frozen", "reported",
      "missing", "shape", "dtype", "bits",
      "exception", "signal", "exit", "memory", "hang", "mismatch", "unknown"};
  // clang-format on
  static_assert(kNames.size() == static_cast<size_t>(Cause::kUnknown) + 1, "name each Cause, in its order");
  return cause <= Cause::kUnknown ? kNames[static_cast<size_t>(cause)] : "";
}

Cause cause_named(std::string_view name) {
  auto cause = Cause::kUnknown;
  while (cause != Cause::kNone && to_string(cause) != name) {
    cause = static_cast<Cause>(static_cast<int>(cause) - 1);
  }
  return cause;
}

int exit_status(Verdict verdict) {
  if (verdict == Verdict::kInconclusive) {
    return 3;
  }
  return verdict == Verdict::kMismatch || verdict == Verdict::kFailed ? 1 : 0;
}

std::string describe_ranks(const std::vector<int>& ranks) {
  const std::set<int> distinct(ranks.begin(), ranks.end());
  std::vector<int> sorted(distinct.begin(), distinct.end());
  if (sorted.empty()) {
    return "no rank";
  }
  if (const size_t unnamed = std::erase_if(sorted, [](int rank) { return rank < 0; }); unnamed > 0) {
    return (sorted.empty() ? "" : describe_ranks(sorted) + ", and ") + base::describe_count(unnamed, "unnamed rank");
  }
  std::vector<std::string> parts;
  for (size_t first = 0; first < sorted.size();) {
    size_t last = first;
    while (last + 1 < sorted.size() && sorted[last + 1] == sorted[last] + 1) {
      ++last;
    }
    const bool range = last - first >= 2;
    parts.push_back(range ? fmt::format("{}-{}", sorted[first], sorted[last]) : std::to_string(sorted[first]));
    first = (range ? last : first) + 1;
  }
  return fmt::format("{} {}{}{}", sorted.size() == 1 ? "rank" : "ranks",
                     fmt::join(parts.begin(), parts.end() - 1, ", "), parts.size() > 1 ? " and " : "", parts.back());
}

std::string describe_shape(const std::vector<std::int64_t>& shape) {
  return fmt::format("[{}]", fmt::join(shape, ", "));
}

int exit_status(const Report& report, bool strict) {
  const auto is_in_doubt = [](const Report& each) {
    return !each.warnings.empty() || each.verdict == Verdict::kConsistent;
  };
  const int status = exit_status(report.verdict);
  return status == 0 && strict && is_in_doubt(report) ? 1 : status;
}

}  // namespace rankwise::report
