#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "report/report.hpp"
#include "tensor/compare/distance.hpp"

// Where the error of a sharded tensor lies, measured by its norm in each slice. region.hpp counts elements instead.
namespace rankwise::tensor {

/// "elements", "rows", "columns", or "slices of dimension 1".
std::string slices_noun(size_t dim, size_t dims);

struct WrongSlices {
  std::string names;  ///< Such as "0-3, 7 and 12 more".
  std::int64_t count = 0;
  bool is_rest_equal = false;
};

/// The slices that are over their part of `limit`, if they leave out a good share of all and have nearly all the error.
/// `errors2` has the squared error of each, or a negative number for one that was not compared.
std::optional<WrongSlices> find_wrong_slices(const std::vector<double>& errors2, double limit);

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
