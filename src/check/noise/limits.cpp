#include "check/judge/noise.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "check/judge/tuning.hpp"
#include "tensor/compare/distance.hpp"

namespace rankwise::check {
namespace {

double over(double value, double limit) {
  if (value == 0) {
    return 0;
  }
  return limit > 0 ? value / limit : std::numeric_limits<double>::infinity();
}

// The root mean square of a typical gradient, by round and by whether it is from before clipping.
std::map<std::pair<int, bool>, double> typical_gradients(const Comparison& comparison) {
  std::map<std::pair<int, bool>, std::vector<double>> sizes;
  for (const Target& target : comparison.targets) {
    if (target.phase == report::Phase::kBackward) {
      sizes[{target.round, target.unclipped}].push_back(
          std::sqrt(target.total.expected2 / static_cast<double>(target.total.count)));
    }
  }
  std::map<std::pair<int, bool>, double> typical;
  for (auto& [round, list] : sizes) {
    std::ranges::sort(list);
    typical[round] = list[list.size() / 2];
  }
  return typical;
}

// Limits where no noise was measured. It must be given the targets in order.
class Tolerances {
 public:
  Tolerances(const Comparison& comparison, tensor::DType precision)
      : tolerance_(tuning::tolerance(precision)), typical_(typical_gradients(comparison)) {}

  void see(const Target& target) {
    if (target.phase == report::Phase::kBackward && !target.unclipped) {
      double& doubt = doubts_[{target.model, target.name}];
      doubt = std::max(doubt, over(std::sqrt(target.total.error2), std::sqrt(target.total.expected2)));
    } else if (target.phase == report::Phase::kUpdate && target.before) {
      const double change = tensor::distance(target.before->open(), target.expected.open()).error2;
      moved_[{target.model, target.name}] += std::isfinite(change) ? std::sqrt(change) : 0;
    }
  }

  double limit(const Target& target) {
    const double norm = std::sqrt(target.total.expected2);
    if (target.phase == report::Phase::kBackward) {
      // A gradient that is zero in theory is all rounding, and has no size of its own to go by.
      const double typical =
          typical_[{target.round, target.unclipped}] * std::sqrt(static_cast<double>(target.total.count));
      return tolerance_ * std::max(norm, typical * tuning::kSmallGradient);
    }
    if (target.phase != report::Phase::kUpdate || !target.before) {
      return tolerance_ * norm;
    }
    const double doubt = doubts_[{target.model, target.name}];
    return moved(target) * std::min(tuning::kOppositeSteps, tolerance_ + (tuning::kSignFlipGrowth * std::sqrt(doubt)));
  }

  /// The length of the reference's steps so far.
  double moved(const Target& target) { return moved_[{target.model, target.name}]; }

 private:
  double tolerance_;
  std::map<std::pair<int, bool>, double> typical_;
  std::map<Path, double> doubts_;
  std::map<Path, double> moved_;
};

// Weights that are copied or averaged from trained ones have the errors that Adam's flipped signs have left in those.
void allow_inherited_errors(const Comparison& comparison, std::vector<Limit>& limits) {
  std::map<tensor::Shape, double> by_shape;
  std::map<Path, double> at_start;
  double of_masters = 0;
  for (size_t begin = 0, end = 0; begin < limits.size(); begin = end) {
    const Target& first = comparison.targets[begin];
    for (; end < limits.size() && comparison.targets[end].round == first.round &&
           comparison.targets[end].phase == first.phase;
         ++end) {
      if (const Target& target = comparison.targets[end]; target.phase == report::Phase::kUpdate && !target.is_copy) {
        double& error = target.model < 0 ? of_masters : by_shape[target.expected.shape];
        error = std::max(error, std::sqrt(target.total.error2));
      }
    }
    for (size_t i = begin; i < end && (first.phase == report::Phase::kInit || first.phase == report::Phase::kUpdate);
         ++i) {
      const Target& target = comparison.targets[i];
      const bool is_copy = target.phase == report::Phase::kInit || target.is_copy;
      const double inherited =
          tuning::kInheritedError *
          (is_copy ? std::max(of_masters, by_shape[target.expected.shape]) : at_start[{target.model, target.name}]);
      if (target.phase == report::Phase::kInit && !target.is_start()) {
        at_start[{target.model, target.name}] = std::sqrt(target.total.error2);
      }
      for (double* limit : {&limits[i].whole, &limits[i].row, &limits[i].along}) {
        *limit = std::max(*limit, inherited);
      }
    }
  }
}

}  // namespace

double Limit::ratio(const tensor::Distance& distance, double share) const {
  if (distance.non_finite > 0) {
    return std::numeric_limits<double>::infinity();
  }
  const double part = std::sqrt(std::min(share, 1.0));
  const double gain = distance.expected2 > 0 ? std::abs(distance.drift) / std::sqrt(distance.expected2) : 0;
  return std::max({over(std::sqrt(distance.error2), whole * part), over(std::sqrt(distance.row_error2), row),
                   over(gain, along * part)});
}

tensor::DType precision_of(const Run& run) {
  tensor::DType coarsest = tensor::DType::kF64;
  for (const RankLog& log : run.ranks) {
    for (const TensorEvent& event : log.tensors) {
      const bool is_computed = event.role == Role::kOutput || event.role == Role::kInitial;
      if (is_computed && tensor::unit_roundoff(event.dtype) > tensor::unit_roundoff(coarsest)) {
        coarsest = event.dtype;
      }
    }
  }
  return coarsest;
}

int probing_units(tensor::DType precision) { return static_cast<int>(tuning::margin(precision) / 2); }

void Noise::add(const Run& run, const Run& reference, int units) {
  ++runs_;
  for (const RankLog& log : run.ranks) {
    const RankLog* twin_log = reference.rank(log.rank);
    for (const TensorEvent& event : log.tensors) {
      const TensorEvent* twin = twin_log == nullptr ? nullptr : twin_log->find(event.key);
      if (twin == nullptr || twin->hash.empty() || event.hash.empty() || twin->shape != event.shape) {
        continue;
      }
      tensor::Distance gap = event.distance.value_or(tensor::Distance{});
      if (!event.distance && event.hash != twin->hash) {
        gap = tensor::distance(run.open(event), reference.open(*twin));
      }
      if (gap.non_finite == 0 && std::isfinite(gap.error2)) {
        Sample& sample = samples_[{log.rank, event.key}];
        sample.whole = std::max(sample.whole, std::sqrt(gap.error2) / units);
        sample.row = std::max(sample.row, std::sqrt(gap.row_error2) / units);
        sample.drift = std::max(sample.drift, std::abs(gap.drift) / units);
      }
    }
  }
}

std::optional<Noise::Sample> Noise::sample_of(const Composite& value) const {
  Sample sum;
  for (const Source& term : value.terms) {
    const auto found = samples_.find({term.log->rank, term.event->key});
    if (found == samples_.end()) {
      return std::nullopt;
    }
    sum.whole += found->second.whole * value.weight;
    sum.row += found->second.row * value.weight;
    sum.drift += found->second.drift * value.weight;
  }
  return sum;
}

std::vector<Limit> Noise::limits(const Comparison& comparison) const {
  const tensor::DType precision = precision_of(*comparison.reference);
  Tolerances tolerances(comparison, precision);
  std::vector<Limit> limits;
  for (const Target& target : comparison.targets) {
    tolerances.see(target);
    const double norm = std::sqrt(target.total.expected2);
    const double row_norm = std::sqrt(target.total.row_expected2);
    const double unit = tensor::unit_roundoff(target.expected.dtype());
    const std::optional<Sample> sample = target.is_start() ? Sample{} : sample_of(target.expected);
    Limit& limit = limits.emplace_back();
    if (!sample) {
      limit.whole = limit.row = limit.along = std::max(tolerances.limit(target), tuning::kWeightFloor * unit * norm);
      continue;
    }
    const auto count = static_cast<double>(target.total.count);
    const double margin = tuning::margin(precision) * std::max(1.0, std::sqrt(tuning::kEnoughElements / count));
    const bool is_weight = target.phase == report::Phase::kInit || target.phase == report::Phase::kUpdate;
    const double floor = unit * (is_weight ? tuning::kWeightFloor : tuning::margin(target.expected.dtype()) / 2);
    limit.noise = sample->whole;
    limit.whole = std::max(margin * sample->whole, floor * norm);
    limit.row = std::max(margin * sample->row, floor * row_norm);
    if (target.phase == report::Phase::kUpdate) {
      limit.whole = std::max(limit.whole, tuning::kChangeFloor * tolerances.moved(target));
      limit.row = std::max(limit.row, limit.whole * tuning::kUpdateRowShare);
    }
    limit.along = limit.whole;
    if (!is_weight && norm > 0 && count >= tuning::kEnoughForFactor) {
      limit.along = std::max({margin * sample->drift / norm, limit.whole * tuning::kFactorShare,
                              tuning::kFactorFloor * tensor::unit_roundoff(precision) * norm});
    }
  }
  allow_inherited_errors(comparison, limits);
  return limits;
}

}  // namespace rankwise::check
