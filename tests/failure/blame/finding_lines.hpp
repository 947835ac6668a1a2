#pragma once

#include <algorithm>
#include <string>

#include "report/report.hpp"

namespace rankwise {

/// The first detail with this label, or nothing.
inline std::string line_of(const Finding& finding, const std::string& label) {
  const auto found = std::ranges::find(finding.details, label, &Detail::label);
  return found == finding.details.end() ? "" : found->text;
}

}  // namespace rankwise
