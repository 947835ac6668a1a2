#pragma once

#include <optional>

#include "report/report.hpp"
#include "tensor/checkpoint/contents.hpp"

namespace rankwise::tensor {

/// How close two checkpoints must be. A tolerance that is not given is the dtype's default.
struct Strictness {
  std::optional<double> rtol{};
  std::optional<double> atol{};
  bool exact = false;  ///< Demand equal dtypes and bits.
};

/// Throws Error if a file cannot be read to its end.
report::Report compare_checkpoints(const Entries& expected, const Entries& actual, const Strictness& strictness);

}  // namespace rankwise::tensor
