#pragma once

#include <gmock/gmock.h>

#include "check/synthetic_trace.hpp"

// The fixture of the tests of check/align, noise, judge and explain.
namespace rankwise::check::synthetic {

using testing::HasSubstr;
using testing::StartsWith;

/// A correct float32 job on two data-parallel ranks, for a test to change.
class SyntheticJob : public testing::Test {
 protected:
  std::string outcome(const JudgeOptions& options = {}, bool has_noise = true) {
    judgement_ = traces_.judge(reference_, ranks_, options, has_noise);
    EXPECT_TRUE(judgement_.report.not_compared == 0 || !judgement_.report.unchecked.empty());
    return outcome_of(judgement_.report);
  }

  /// Replaces the job with a correct one in bfloat16.
  void use_bfloat16() {
    reference_ = one_process(tensor::DType::kBF16);
    split();
  }

  /// Derives the ranks again, from a reference that the test has changed or replaced.
  void split(int world = 2) { ranks_ = data_parallel(reference_, world); }

  void on_all_ranks(const std::string& kind, int step, const std::string& prefix,
                    const std::function<void(Entry&)>& change) {
    std::ranges::for_each(ranks_, [&](RankSpec& rank) { rank.each(kind, step, prefix, change); });
  }

  [[nodiscard]] const report::Report& report() const { return judgement_.report; }
  [[nodiscard]] const std::string& summary() const { return report().findings.at(0).summary; }

  /// Why `name` is listed as unchecked, or "".
  [[nodiscard]] std::string why_unchecked(const std::string& name) const {
    const auto item = std::ranges::find(report().unchecked, name, &report::Unchecked::name);
    return item == report().unchecked.end() ? "" : item->why;
  }

  Traces traces_;
  RankSpec reference_ = one_process();
  Ranks ranks_ = data_parallel(reference_);
  Judgement judgement_;
};

inline std::function<void(Entry&)> scale_by(double factor) {
  return [=](Entry& entry) { entry.values = entry.values.times(factor); };
}

inline std::function<void(Entry&)> add_error(double size) {
  return [=](Entry& entry) { entry.values = entry.values.with_error(size); };
}

}  // namespace rankwise::check::synthetic
