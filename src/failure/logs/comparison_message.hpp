#pragma once

#include <string>
#include <vector>

#include "report/report.hpp"

namespace rankwise::failure {

struct NotClose {
  bool contradicts_itself = false;        ///< The values changed while they were compared.
  std::vector<report::Detail> details{};  ///< Its figures, what they suggest and how surely, and what to run next.
};

/// Reads the message of a failed comparison, as PyTorch (old or new), NumPy or Rankwise writes it.
NotClose read_not_close(const std::string& message);

}  // namespace rankwise::failure
