#include "check/noise/limits.hpp"

#include <algorithm>

#include "check/align/tuning.hpp"

namespace rankwise::check {
namespace {

double margin_for(tensor::DType precision, double elements) {
  return tuning::margin(precision) * std::max(1.0, std::sqrt(tuning::kMinElementsForMargin / elements));
}

// The median root mean square of the gradients, by iteration and by whether they are from before clipping.
std::map<std::pair<int, bool>, double> typical_gradients(const Comparison& comparison) {
  std::map<std::pair<int, bool>, std::vector<double>> sizes;
  for (const TensorPair& pair : comparison.pairs) {
    if (pair.phase == Phase::kBackward) {
      sizes[{pair.iteration, pair.unclipped}].push_back(
          std::sqrt(pair.total.expected2 / static_cast<double>(pair.total.count)));
    }
  }
  std::map<std::pair<int, bool>, double> typical;
  for (const auto& [iteration, list] : sizes) {
    typical[iteration] = upper_median(list);
  }
  return typical;
}

// The limits for tensors whose noise was not measured. add() must be given every pair, in order of execution.
class FallbackLimits {
 public:
  FallbackLimits(const Comparison& comparison, tensor::DType precision)
      : tolerance_(tuning::tolerance(precision)), typical_(typical_gradients(comparison)) {}

  void add(const TensorPair& pair) {
    if (pair.phase == Phase::kBackward && !pair.unclipped) {
      double& gradient_error = gradient_errors_[{pair.model, pair.name}];
      gradient_error = std::max(gradient_error, pair.relative(std::sqrt(pair.total.error2)));
    } else if (pair.phase == Phase::kUpdate && pair.previous) {
      const double change =
          distance_between(pair.previous->values(), pair.reference.values()).value_or(tensor::Distance{}).error2;
      double& total = total_changes_[{pair.model, pair.name}];
      total = (pair.is_restarted ? 0 : total) + (std::isfinite(change) ? std::sqrt(change) : 0);
    }
  }

  double limit(const TensorPair& pair) {
    const double norm = std::sqrt(pair.total.expected2);
    if (pair.phase == Phase::kBackward) {
      // A gradient that is zero in theory holds only rounding, so its own norm cannot scale its limit.
      const double typical =
          typical_[{pair.iteration, pair.unclipped}] * std::sqrt(static_cast<double>(pair.total.count));
      return tolerance_ * std::max(norm, typical * tuning::kSmallGradient);
    }
    if (pair.phase != Phase::kUpdate || !pair.previous) {
      return tolerance_ * norm;
    }
    const double gradient_error = gradient_errors_[{pair.model, pair.name}];
    return total_change(pair) *
           std::min(tuning::kOppositeSteps, tolerance_ + (tuning::kSignFlipGrowth * std::sqrt(gradient_error)));
  }

  /// The summed norms of the reference's updates of this weight so far, or since it last took the ranks' value.
  double total_change(const TensorPair& pair) { return total_changes_[{pair.model, pair.name}]; }

 private:
  double tolerance_;
  std::map<std::pair<int, bool>, double> typical_;
  std::map<ModulePath, double> gradient_errors_;
  std::map<ModulePath, double> total_changes_;
};

// Data that is prepared for a whole batch may be rounded differently. The noise runs do not move it, and an output that
// mostly repeats it, as with a residual branch that starts at zero, has no other noise.
void allow_rounded_data(const Comparison& comparison, tensor::DType precision, std::vector<Limit>& limits) {
  std::map<int, double> by_iteration;
  for (size_t i = 0; i < limits.size(); ++i) {
    const TensorPair& pair = comparison.pairs[i];
    Limit& limit = limits[i];
    double& error = by_iteration[pair.iteration];
    if (pair.phase == Phase::kInput && !pair.reference.terms.front().event->computed && pair.total.error2 > 0 &&
        limit.ratio(pair.total) <= 1) {
      error = std::max(error, pair.relative_error(pair.total));
    } else if (pair.phase == Phase::kForward) {
      const double allowed = tuning::margin(precision) * error;
      limit.whole = std::max(limit.whole, allowed * std::sqrt(pair.total.expected2));
      limit.along = std::max(limit.along, allowed * std::sqrt(pair.total.expected2));
      limit.row = std::max(limit.row, allowed * std::sqrt(pair.total.row_expected2));
    }
  }
}

// Weights that are copied or averaged from trained ones inherit the errors that Adam's flipped signs left there.
void allow_inherited_errors(const Comparison& comparison, std::vector<Limit>& limits) {
  std::map<tensor::Shape, double> by_shape;
  std::map<ModulePath, double> at_start;
  double of_masters = 0;
  for (size_t begin = 0, end = 0; begin < limits.size(); begin = end) {
    const TensorPair& first = comparison.pairs[begin];
    for (; end < limits.size() && comparison.pairs[end].iteration == first.iteration &&
           comparison.pairs[end].phase == first.phase;
         ++end) {
      if (const TensorPair& pair = comparison.pairs[end]; pair.phase == Phase::kUpdate && !pair.is_copy) {
        double& error = pair.model < 0 ? of_masters : by_shape[pair.reference.shape];
        error = std::max(error, std::sqrt(pair.total.error2));
      }
    }
    for (size_t i = begin; i < end && (first.phase == Phase::kInit || first.phase == Phase::kUpdate); ++i) {
      const TensorPair& pair = comparison.pairs[i];
      const bool is_copy = pair.phase == Phase::kInit || pair.is_copy;
      const double inherited = tuning::kInheritedError * (is_copy ? std::max(of_masters, by_shape[pair.reference.shape])
                                                                  : at_start[{pair.model, pair.name}]);
      if (pair.phase == Phase::kInit && !pair.is_initial_weight()) {
        at_start[{pair.model, pair.name}] = std::sqrt(pair.total.error2);
      }
      for (double* limit : {&limits[i].whole, &limits[i].row, &limits[i].along}) {
        *limit = std::max(*limit, inherited);
      }
    }
  }
}

}  // namespace

double Limit::ratio(const tensor::Distance& distance, double fraction) const {
  if (distance.non_finite > 0) {
    return HUGE_VAL;
  }
  const double part = std::sqrt(std::min(fraction, 1.0));
  const double gain = distance.expected2 > 0 ? std::abs(distance.drift) / std::sqrt(distance.expected2) : 0;
  return std::max({ratio_to(std::sqrt(distance.error2), whole * part), ratio_to(std::sqrt(distance.row_error2), row),
                   ratio_to(gain, along * part)});
}

std::vector<Limit> limits_of(const Comparison& comparison, const Noise& noise) {
  const tensor::DType precision = precision_of(*comparison.reference);
  FallbackLimits fallback(comparison, precision);
  std::vector<Limit> limits;
  for (const TensorPair& pair : comparison.pairs) {
    fallback.add(pair);
    const double norm = std::sqrt(pair.total.expected2);
    const double row_norm = std::sqrt(pair.total.row_expected2);
    const double unit = tensor::unit_roundoff(pair.reference.dtype());
    const std::optional<Noise::Size> measured = pair.is_initial_weight() ? Noise::Size{} : noise.of(pair.reference);
    Limit& limit = limits.emplace_back();
    if (!measured) {
      limit.whole = limit.row = limit.along = std::max(fallback.limit(pair), tuning::kWeightFloor * unit * norm);
      continue;
    }
    const auto count = static_cast<double>(pair.total.count);
    const double margin = margin_for(precision, count);
    const bool is_weight = pair.phase == Phase::kInit || pair.phase == Phase::kUpdate;
    const double floor = unit * (is_weight ? tuning::kWeightFloor : tuning::margin(pair.reference.dtype()) / 2);
    limit.noise = measured->whole;
    limit.whole = std::max(margin * measured->whole, floor * norm);
    limit.row = std::max(margin * measured->row, floor * row_norm);
    if (pair.phase == Phase::kUpdate) {
      limit.whole = std::max(limit.whole, tuning::kChangeFloor * fallback.total_change(pair));
      limit.row = std::max(limit.row, limit.whole * tuning::kUpdateRowFraction);
    }
    limit.along = limit.whole;
    if (!is_weight && norm > 0 && count >= tuning::kMinElementsForFactor) {
      limit.along = std::max({margin * measured->drift / norm, limit.whole * tuning::kFactorFraction,
                              tuning::kFactorFloor * tensor::unit_roundoff(precision) * norm});
    }
  }
  if (noise.is_measured()) {
    allow_rounded_data(comparison, precision, limits);
  }
  allow_inherited_errors(comparison, limits);
  return limits;
}

std::vector<Limit> limits_of_state(const Comparison& comparison, const Noise& noise) {
  const tensor::DType precision = precision_of(*comparison.reference);
  // The relative errors that have been seen so far: of weights by their shape, and of gradients by their name.
  std::map<tensor::Shape, double> of_weights;
  std::map<ModulePath, double> of_gradients;
  double of_masters = 0;
  auto earlier = comparison.pairs.begin();
  std::vector<Limit> limits;
  for (const TensorPair& pair : comparison.state) {
    for (; earlier != comparison.pairs.end() && earlier->iteration <= pair.iteration; ++earlier) {
      if (earlier->phase == Phase::kUpdate || earlier->phase == Phase::kBackward) {
        double& error = earlier->phase == Phase::kBackward ? of_gradients[{earlier->model, earlier->name}]
                        : earlier->model < 0               ? of_masters
                                                           : of_weights[earlier->reference.shape];
        error = std::max(error, std::min(1.0, earlier->relative_error(earlier->total)));
      }
    }
    const double norm = std::sqrt(pair.total.expected2);
    const std::optional<Noise::Size> measured = pair.iteration < 0 ? Noise::Size{} : noise.of(pair.reference);
    const auto count = static_cast<double>(pair.total.count);
    const double margin = margin_for(precision, count);
    const double inherited =
        std::max({of_weights[pair.reference.shape], of_masters,
                  pair.state_role() == Role::kOptimizerState ? of_gradients[{pair.model, pair.name}] : 0});
    const double rounding = tensor::unit_roundoff(pair.reference.dtype());
    Limit& limit = limits.emplace_back(Limit{.noise = measured ? measured->whole : 0});
    limit.whole =
        std::max(measured ? tuning::kInheritedError * margin * measured->whole : tuning::tolerance(precision) * norm,
                 tuning::kStateMargin * std::max(rounding, count > 1 ? inherited : 0) * norm);
    limit.row = limit.along = limit.whole;
  }
  return limits;
}

}  // namespace rankwise::check
