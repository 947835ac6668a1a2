#pragma once

#include <string>
#include <vector>

#include "report/report.hpp"

// Tells, from the message of a failed tensor comparison alone, whether rounding or a fault is the likelier cause.
namespace rankwise::failure {

struct ComparisonMessage {
  bool contradicts_itself = false;        ///< The values changed while they were compared.
  std::vector<report::Detail> details{};  ///< The figures, what they suggest and how surely, and what to run next.
};

/// Reads the message of a failed comparison, as PyTorch (old or new), NumPy or Rankwise writes it.
ComparisonMessage read_comparison_message(const std::string& message);

}  // namespace rankwise::failure
