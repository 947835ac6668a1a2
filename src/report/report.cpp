#include "report/report.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>

namespace rankwise::report {

void remove_repeats(std::vector<Unchecked>& items) {
  std::set<std::pair<std::string, std::string>> seen;
  std::erase_if(items, [&](const Unchecked& item) { return !seen.emplace(item.name, item.why).second; });
}

const char* to_string(Verdict verdict) {
  constexpr std::array kNames{"identical", "rounding", "close", "mismatch", "ok", "failed", "inconclusive"};
  return kNames.at(static_cast<size_t>(verdict));
}

const char* to_string(Phase phase) {
  constexpr std::array kNames{"init", "input", "forward", "backward", "update"};
  return kNames.at(static_cast<size_t>(phase));
}

int exit_status(Verdict verdict) {
  if (verdict == Verdict::kInconclusive) {
    return 3;
  }
  return verdict == Verdict::kMismatch || verdict == Verdict::kFailed ? 1 : 0;
}

std::string describe_ranks(const std::vector<int>& ranks) {
  std::vector<int> sorted = ranks;
  std::ranges::sort(sorted);
  sorted.erase(std::unique(sorted.begin(), sorted.end()), sorted.end());
  if (sorted.empty()) {
    return "no rank";
  }
  if (const size_t unnamed = std::erase_if(sorted, [](int rank) { return rank < 0; }); unnamed > 0) {
    return fmt::format("{}{} unnamed rank{}", sorted.empty() ? "" : describe_ranks(sorted) + ", and ", unnamed,
                       unnamed == 1 ? "" : "s");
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
  std::string text = (sorted.size() == 1 ? "rank " : "ranks ") + parts.front();
  for (size_t i = 1; i < parts.size(); ++i) {
    text += i + 1 == parts.size() ? " and " : ", ";
    text += parts[i];
  }
  return text;
}

std::string describe_shape(const std::vector<std::int64_t>& shape) {
  return fmt::format("[{}]", fmt::join(shape, ", "));
}

}  // namespace rankwise::report
