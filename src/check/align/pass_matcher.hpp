#pragma once

#include "check/align/comparison.hpp"

// Finds, for each pass of the actual run, the reference's passes that had its samples, and their matching calls.
namespace rankwise::check {

const RecordedTensor* find_slot(const std::vector<RecordedTensor>& sources, const std::string& slot);

/// Whether `output` is among the results of the pass as a whole.
bool returns(const Pass& pass, const RecordedTensor& output);

/// Whether `other` has `input` in another place of one list, as when a model takes a list of images of any sizes.
bool is_elsewhere_in_list(const RecordedTensor& input, const Pass& other);

class PassMatcher {
 public:
  explicit PassMatcher(const Comparison& comparison);

  [[nodiscard]] const std::vector<Pass>& actual() const { return actual_; }
  const std::vector<SampleMap>& sample_maps_of(const Pass& pass);

  /// The same call of the same module in the reference's pass `other`, if there is one.
  [[nodiscard]] const ModuleCall* find_counterpart(const Pass& pass, size_t index, const Pass& other) const;
  /// Whether the two passes begin at the same place in the model, so that their inputs are comparable.
  [[nodiscard]] bool starts_at_same_module(const Pass& pass, const Pass& other) const;
  [[nodiscard]] int iteration_of(const Pass& pass) const;
  [[nodiscard]] const RankLayout& layout_of(const Pass& pass) const;

  /// The next two are complete once sample_maps_of() has been called for every pass.
  std::vector<SampleMismatch> sample_mismatches(bool of_evaluations);
  [[nodiscard]] bool inputs_unaligned() const { return inputs_unaligned_; }

 private:
  /// Whether no step has used the gradients of `pass`.
  [[nodiscard]] bool is_evaluation(const Pass& pass) const;
  [[nodiscard]] std::optional<ModulePath> translate(const Pass& pass, const ModulePath& path) const;
  [[nodiscard]] std::vector<const Pass*> candidate_passes(const Pass& pass) const;
  std::vector<SampleMap> match_by_input(const Pass& pass, const std::vector<const Pass*>& others);
  std::vector<SampleMap> match_by_output(const Pass& pass, const std::vector<const Pass*>& others);
  std::vector<SampleMap> match_by_order(const Pass& pass, const std::vector<const Pass*>& others);
  std::vector<SampleMap> match_mark(const Pass& mark, const std::vector<const Pass*>& others);

  const Comparison& comparison_;
  std::vector<Pass> reference_;
  std::vector<Pass> actual_;
  SliceCache hashes_;
  SampleTally tally_;
  SampleTally evaluation_tally_;
  std::set<std::string> results_;  // The hashes of what the ranks' passes return.
  std::map<const Pass*, std::vector<SampleMap>> sample_maps_;
  bool inputs_unaligned_ = false;
};

}  // namespace rankwise::check
