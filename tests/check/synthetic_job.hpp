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
  /// Every tensor of the reference gets a noise of one unit roundoff, unless `has_noise` is false.
  std::string outcome(const JudgeOptions& options = {}, bool has_noise = true) {
    const check::Run& run = traces_.add({reference_});
    comparison_ = compare_runs(run, traces_.add(ranks_));
    Noise noise;
    if (has_noise) {
      noise.add(noise_run(run, tensor::unit_roundoff(reference_.dtype)), run);
    }
    judgement_ = judge(comparison_, noise, options);
    explain(comparison_, judgement_);
    EXPECT_TRUE(judgement_.report.not_compared == 0 || !judgement_.report.unchecked.empty());
    return outcome_of(judgement_.report);
  }

  /// Replaces the job with a correct one in `dtype`.
  void reset(tensor::DType dtype, int steps = 2) {
    reference_ = one_process(dtype, steps);
    split();
  }

  /// Derives the ranks again, from a reference that the test has changed or replaced.
  void split(int world = 2) { ranks_ = data_parallel(reference_, world); }

  void on_all_ranks(const std::string& kind, int step, const std::string& prefix,
                    const std::function<void(Entry&)>& change) {
    std::ranges::for_each(ranks_, [&](RankSpec& rank) { rank.each(kind, step, prefix, change); });
  }

  /// Gives the reference and the ranks a tensor of state, with new values at the start of each step.
  void add_state(Entry entry) {
    for (entry.step = 0; entry.step < reference_.steps; ++entry.step) {
      entry.values = Values::random({kWidth, kWidth}, seed_of(entry.kind, entry.step));
      reference_.entries.push_back(entry);
    }
    split(static_cast<int>(ranks_.size()));
  }

  /// Changes the outputs of the modules with these exact names, on rank 1.
  void on_outputs_of_rank_1(int step, const std::vector<std::string>& names,
                            const std::function<void(Entry&)>& change) {
    std::ranges::for_each(names, [&](const std::string& name) { change(ranks_[1].at("output", step, name)); });
  }

  [[nodiscard]] const report::Report& report() const { return judgement_.report; }
  [[nodiscard]] const std::string& summary() const { return report().findings.at(0).summary; }

  /// Why `name` is listed as unchecked, or "".
  [[nodiscard]] std::string why_unchecked(const std::string& name) const {
    const auto item = std::ranges::find(report().unchecked, name, &report::Unchecked::name);
    return item == report().unchecked.end() ? "" : item->why;
  }

  [[nodiscard]] check::Run noise_run(const check::Run& reference, double unit) const {
    check::Run run = reference;
    for (TensorEvent& event : run.ranks[0].tensors) {
      const StoredValues values = reference.values(event);
      const tensor::Distance own = distance_between(values, values).value();
      const double size = unit * (noisier_.contains(event.name) ? noisier_.at(event.name) : 1);
      event.distance =
          tensor::Distance{.error2 = size * size * own.expected2, .row_error2 = size * size * own.row_expected2};
    }
    return run;
  }

  Traces traces_;
  std::map<std::string, double> noisier_;  ///< The noise of tensors with this name is that many times larger.
  RankSpec reference_ = one_process();
  Ranks ranks_ = data_parallel(reference_);
  Comparison comparison_;
  Judgement judgement_;
};

inline std::function<void(Entry&)> scale_by(double factor) {
  return [=](Entry& entry) { entry.values = entry.values.times(factor); };
}

inline std::function<void(Entry&)> add_error(double size) {
  return [=](Entry& entry) { entry.values = entry.values.with_error(size); };
}

}  // namespace rankwise::check::synthetic
