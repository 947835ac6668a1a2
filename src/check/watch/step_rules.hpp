#pragma once

#include <unordered_map>

#include "check/watch/watched_step.hpp"

// The rules of check/rules for a job that goes on. Each is given the steps of one optimizer in order, and keeps only
// what it needs of the last. With no run on one rank to tell what is meant, a broken rule is a fault only if a wrapper
// or equal gradients have declared it.
namespace rankwise::check {

/// Copies of weights, optimizer state, learning rates and other lasting tensors agree.
class CopiesRule {
 public:
  void apply(const WatchedStep& step, const std::vector<RankTensors>& tensors, RuleResults& results);

 private:
  struct Suspicion {
    report::Finding finding;
    bool is_certain = false;
  };
  struct Copies {
    std::vector<std::vector<int>> sets;        ///< Ranks that have been seen to treat the tensor as one.
    std::optional<std::uint64_t> first_value;  ///< Of a tensor that is not trained.
    bool is_dropped = false;
    std::optional<Suspicion> cause;  ///< What has differed in the last step, and will make the weights differ.
  };

  std::optional<Suspicion> compare(const WatchedStep& step, const RankTensors& same, Copies& copies,
                                   RuleResults& results) const;
  static std::optional<Suspicion> find_cause(const WatchedStep& step, const RankTensors& same);
  static std::vector<RankTensors> sets_among(const RankTensors& tensors, Copies& copies);
  void find_independent_ranks(const WatchedStep& step, const std::vector<RankTensors>& tensors, RuleResults& results);

  std::unordered_map<std::string, Copies> by_tensor_;
  std::optional<std::int64_t> last_step_;
  std::vector<report::Finding> unreduced_;  // Of the first step, if no gradient in it was reduced.
};

/// A gradient is one multiple of the sum of the ranks' own.
class OwnSumsRule {
 public:
  void apply(const WatchedStep& step, const std::vector<RankTensors>& tensors, RuleResults& results);

  [[nodiscard]] bool has_checked() const { return has_checked_; }

 private:
  bool has_checked_ = false;
  std::unordered_map<std::string, std::vector<double>> last_seen_;
  std::optional<std::int64_t> last_step_;
  bool has_uncleared_ = false;
  bool is_changed_between_passes_ = false;
};

/// No NaN reaches a weight.
class NonFiniteRule {
 public:
  void apply(const WatchedStep& step, RuleResults& results);
  /// The last step's result is never seen, so a gradient in it that is not finite counts as having reached it.
  void conclude(RuleResults& results);

 private:
  std::optional<report::Finding> origin_;  // Of the last step's gradients, if they were not finite.
};

/// Where the first NaN of the step's inputs, outputs or own gradients is, if there is one.
std::optional<report::Finding> find_first_nan(const WatchedStep& step);

/// The gradient is that rank's own, up to a factor.
bool is_own_gradient(const WatchedTensor& tensor);

}  // namespace rankwise::check
