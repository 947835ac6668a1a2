#pragma once

#include <span>
#include <string>
#include <vector>

#include "report/report.hpp"
#include "tensor/compare/distance.hpp"

// Where the error of a sharded tensor lies, measured by its norm in each slice. region.hpp counts elements instead.
namespace rankwise::tensor {

/// "elements", "rows", "columns", or "slices of dimension 1".
std::string slices_noun(size_t dim, size_t dims);

class ErrorProfile {
 public:
  /// `reference` must outlive the profile. `reference2` is its squared norm.
  ErrorProfile(const TensorView& reference, double reference2);

  /// Adds the error of the shard that `ranks` hold.
  void add(const TensorView& actual, std::span<const Span> spans, std::vector<int> ranks);

  /// The fewest slices of one dimension outside which the tensor is within its part of `limit`, such as "columns 8-15
  /// (80 of 160 elements); the rest is identical".
  [[nodiscard]] std::string describe(double limit) const;
  [[nodiscard]] const report::ErrorMap& map() const { return map_; }

 private:
  const TensorView& reference_;
  double typical_;
  std::vector<std::vector<double>> errors2_;  // The squared error in each slice of each dimension.
  report::ErrorMap map_;
};

}  // namespace rankwise::tensor
