#pragma once

#include <map>
#include <optional>
#include <string>

#include "check/judge/comparison.hpp"

namespace rankwise::check {

/// How far a tensor may be from the reference's and still be right. All are norms, not relative to anything.
struct Limit {
  double noise = 0;  ///< What was measured, if anything.
  double whole = 0;
  double row = 0;    ///< For any one row, since a few wrong rows hide in the whole.
  double along = 0;  ///< For the part of the error that is a multiple of the reference.

  /// Above 1 when `distance` is over the limit for a tensor of which it covers `share`.
  [[nodiscard]] double ratio(const tensor::Distance& distance, double share = 1) const;
};

/// The coarsest floating-point type that a run computes in.
tensor::DType precision_of(const Run& run);

/// The rounding units of a noise run that looks for a ReLU or a router on the edge. Such a run moves a smooth tensor
/// half way to its limit, so it raises a limit only where something jumps.
int probing_units(tensor::DType precision);

/// The largest distances of perturbed runs from the reference, tensor by tensor.
class Noise {
 public:
  /// `run` was perturbed by `units`, and holds either distances or tensors.
  void add(const Run& run, const Run& reference, int units = 1);
  [[nodiscard]] bool is_measured() const { return runs_ > 0; }

  /// One for each of the comparison's targets. Where nothing was measured they are tolerances.
  [[nodiscard]] std::vector<Limit> limits(const Comparison& comparison) const;

 private:
  struct Sample {
    double whole = 0;
    double row = 0;
    double drift = 0;
  };
  [[nodiscard]] std::optional<Sample> sample_of(const Composite& value) const;

  std::map<std::pair<int, std::string>, Sample> samples_;
  int runs_ = 0;
};

}  // namespace rankwise::check
