#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "check/align/tensor_pair.hpp"
#include "check/align/tuning.hpp"

namespace rankwise::check {

/// How a sampled gradient follows from the sum of the ranks' own.
struct Multiple {
  double factor = 0;
  double residual = 0;   ///< What the factor leaves, relative to the gradient.
  bool cancels = false;  ///< The ranks' own nearly cancel out, so the factor is uncertain.
};

/// Leaves out the elements that are NaN in `seen`. `parts2` is the sum of the squared norms of the terms of `sum`.
inline Multiple fit_multiple(const std::vector<double>& seen, const std::vector<double>& sum, double parts2) {
  double seen2 = 0;
  double sum2 = 0;
  double product = 0;
  for (size_t i = 0; i < seen.size(); ++i) {
    if (!std::isnan(seen[i])) {
      seen2 += seen[i] * seen[i];
      sum2 += sum[i] * sum[i];
      product += seen[i] * sum[i];
    }
  }
  const double factor = sum2 > 0 ? product / sum2 : 0;
  // Rounding follows the size of the terms, which may be far above that of their sum.
  return {.factor = factor,
          .residual = ratio_to(std::sqrt(std::max(0.0, seen2 - (factor * product))),
                               std::sqrt(std::max(seen2, factor * factor * parts2))),
          .cancels = sum2 <= std::pow(tuning::kNearFactor, 2) * parts2};
}

}  // namespace rankwise::check
