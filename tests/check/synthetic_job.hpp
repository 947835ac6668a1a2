#pragma once

#include <gmock/gmock.h>

#include "check/judge/synthetic_trace.hpp"

namespace rankwise::check::synthetic {

/// A correct float32 job on two data-parallel ranks, for a test to change.
class Judging : public testing::Test {
 protected:
  std::string outcome(const Standard& standard = {}, bool has_noise = true) {
    judgement_ = traces_.judge(reference_, ranks_, standard, has_noise);
    EXPECT_TRUE(judgement_.report.not_compared == 0 || !judgement_.report.unchecked.empty());
    return outcome_of(judgement_.report);
  }

  /// Derives the ranks again, from a reference that the test has changed or replaced.
  void split(int world = 2) { ranks_ = data_parallel(reference_, world); }

  void on_all_ranks(const std::string& kind, int step, const std::string& prefix,
                    const std::function<void(Entry&)>& change) {
    std::ranges::for_each(ranks_, [&](Script& rank) { rank.each(kind, step, prefix, change); });
  }

  [[nodiscard]] const report::Report& report() const { return judgement_.report; }
  [[nodiscard]] const std::string& summary() const { return report().findings.at(0).summary; }

  /// Why `name` is listed as unchecked, or "".
  [[nodiscard]] std::string why_unchecked(const std::string& name) const {
    const auto item = std::ranges::find(report().unchecked, name, &report::Unchecked::name);
    return item == report().unchecked.end() ? "" : item->why;
  }

  Traces traces_;
  Script reference_ = one_process();
  Ranks ranks_ = data_parallel(reference_);
  Judgement judgement_;
};

inline std::function<void(Entry&)> scale_by(double factor) {
  return [=](Entry& entry) { entry.values = entry.values.times(factor); };
}

inline std::function<void(Entry&)> spoil_by(double size) {
  return [=](Entry& entry) { entry.values = entry.values.spoilt(size); };
}

}  // namespace rankwise::check::synthetic
