#include "check/explain/backward_path.hpp"

#include <fmt/format.h>

#include "check/align/tuning.hpp"
#include "check/noise/noise.hpp"

namespace rankwise::check {
namespace {

class BackwardPath {
 public:
  BackwardPath(const Comparison& comparison, const std::vector<OutputGradient>& gradients)
      : gradients_(gradients),
        tolerance_(tuning::loss_tolerance(precision_of(*comparison.reference))),
        factors_(gradients.size()) {
    for (size_t i = gradients.size(); i-- > 0;) {
      const std::vector<size_t>& later = gradients[i].downstream;
      factors_[i] = later.empty() ? gradients[i].usual_factor() : factors_[std::ranges::max(later)];
    }
  }

  /// The ranks whose gradient is no multiple of the reference's, or another multiple than their loss gives.
  [[nodiscard]] std::vector<int> wrong_ranks(size_t index) const {
    std::set<int> ranks;
    for (const OutputGradient::Part& part : gradients_[index].parts) {
      const bool is_rescaled =
          part.factor != 0 && factors_[index] != 0 && std::abs((part.factor / factors_[index]) - 1) > tolerance_;
      if (!part.is_multiple || is_rescaled) {
        ranks.insert(part.rank);
      }
    }
    return {ranks.begin(), ranks.end()};
  }

  /// The last output of the module that has `weight`, and a wrong one if there is any.
  [[nodiscard]] std::optional<size_t> output_of_owner(const TensorPair& weight) const {
    const ModulePath owner = parent_of({weight.model, weight.name});
    std::optional<size_t> found;
    for (size_t i = 0; i < gradients_.size(); ++i) {
      const bool is_owner = ModulePath{gradients_[i].pair->model, gradients_[i].pair->name} == owner;
      found = is_owner && (!found || wrong_ranks(*found).empty() || !wrong_ranks(i).empty()) ? i : found;
    }
    return found;
  }

  /// Follows wrong gradients from `index` towards the loss, to the last.
  [[nodiscard]] size_t last_wrong_after(size_t index) const {
    std::set<size_t> pending{index};
    size_t last = index;
    while (!pending.empty()) {
      last = pending.extract(pending.begin()).value();
      for (const size_t next : gradients_[last].downstream) {
        if (!wrong_ranks(next).empty()) {
          pending.insert(next);
        }
      }
    }
    return last;
  }

  [[nodiscard]] std::string describe(size_t index) const {
    const OutputGradient& wrong = gradients_[index];
    const double factor = wrong.usual_factor() / factors_[index];
    std::string how = fmt::format("{:.3g} times what it should be", factor);
    if (wrong.is_partial) {
      how = "only each rank's own share, so a sum over the ranks is missing between them";
    } else if (!wrong.wrong_ranks().empty() || std::abs(factor - 1) <= tolerance_) {
      how = "wrong";
    }
    return fmt::format("the gradient is right at the output of {}, and at the output of {} it is {}",
                       gradients_[std::ranges::min(wrong.downstream)].pair->display_name(), wrong.pair->display_name(),
                       how);
  }

 private:
  const std::vector<OutputGradient>& gradients_;
  double tolerance_;
  std::vector<double> factors_;  // What each gradient's factor should be: that of the last output after it.
};

}  // namespace

BackwardPlace place_in_backward_pass(const Comparison& comparison, const std::vector<OutputGradient>& gradients,
                                     const std::vector<JudgedPair>& origins) {
  const BackwardPath path(comparison, gradients);
  for (size_t i = 0; i < std::min(origins.size(), tuning::kMaxExplained); ++i) {
    const std::optional<size_t> output = path.output_of_owner(*origins[i].pair);
    if (!output) {
      continue;
    }
    if (path.wrong_ranks(*output).empty()) {
      const std::string& owner = gradients[*output].pair->name;
      // A module that has children may use its own weight before any of them.
      const bool has_children = std::ranges::any_of(gradients, [&](const OutputGradient& other) {
        return other.pair->call->parent == gradients[*output].pair->call->id;
      });
      if (has_children) {
        continue;
      }
      return {.evidence = i > 0 ? ""
                                : fmt::format("the gradient that reaches {} is right, so the fault is in this weight's "
                                              "own gradient or in its reduction",
                                              owner.empty() ? "the model" : owner),
              .is_at_weight = true};
    }
    const size_t last = path.last_wrong_after(*output);
    if (gradients[last].downstream.empty()) {
      return {};
    }
    std::set<int> holders;
    std::ranges::for_each(gradients[last].parts, [&](const auto& part) { holders.insert(part.rank); });
    std::vector<int> ranks = path.wrong_ranks(last);
    return {i, path.describe(last), ranks.size() < holders.size() ? ranks : std::vector<int>{}};
  }
  return {};
}

}  // namespace rankwise::check
