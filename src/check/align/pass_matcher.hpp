#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "check/judge/comparison.hpp"
#include "check/judge/passes.hpp"
#include "check/judge/sample_tally.hpp"

namespace rankwise::check {

const Source* in_slot(const std::vector<Source>& sources, const std::string& slot);

/// Whether `output` is among the results of the pass as a whole.
bool returns(const Pass& pass, const Source& output);

/// Finds, for each pass of the actual run, the reference's passes that had its samples, and their matching calls.
class PassMatcher {
 public:
  explicit PassMatcher(const Comparison& comparison);

  [[nodiscard]] const std::vector<Pass>& actual() const { return mine_; }
  const std::vector<Share>& shares_of(const Pass& pass);

  /// The same call of the same module in the reference's pass `other`, if there is one.
  [[nodiscard]] const ModuleCall* counterpart(const Pass& pass, size_t index, const Pass& other) const;
  /// Whether the two begin at the same place in the model, so that their inputs are comparable.
  [[nodiscard]] bool begins_like(const Pass& pass, const Pass& other) const;
  [[nodiscard]] int round_of(const Pass& pass) const;
  [[nodiscard]] const RankLayout& layout_of(const Pass& pass) const;

  /// These hold once every pass has been asked for its shares.
  std::vector<SampleGap> gaps(bool of_evaluations);
  [[nodiscard]] bool inputs_unaligned() const { return inputs_unaligned_; }

 private:
  /// No step has used its gradients.
  [[nodiscard]] bool is_evaluation(const Pass& pass) const;
  [[nodiscard]] std::optional<Path> translate(const Pass& pass, const Path& path) const;
  [[nodiscard]] std::vector<const Pass*> relatives(const Pass& pass) const;
  std::vector<Share> shares_by_input(const Pass& pass, const std::vector<const Pass*>& others);
  std::vector<Share> shares_by_output(const Pass& pass, const std::vector<const Pass*>& others);
  std::vector<Share> shares_by_turn(const Pass& pass, const std::vector<const Pass*>& others);
  std::vector<Share> shares_of_mark(const Pass& mark, const std::vector<const Pass*>& others);

  const Comparison& comparison_;
  std::vector<Pass> theirs_;
  std::vector<Pass> mine_;
  SampleFinder finder_;
  SampleTally tally_;
  SampleTally evaluation_tally_;
  std::set<std::string> results_;  // The hashes of what the ranks' passes return.
  std::map<const Pass*, std::vector<Share>> shares_;
  bool inputs_unaligned_ = false;
};

}  // namespace rankwise::check
