#pragma once

#include <algorithm>
#include <string>

#include "report/report.hpp"

namespace rankwise::failure {

/// The first detail with this label, or nothing.
inline std::string line_of(const report::Finding& finding, const std::string& label) {
  const auto found = std::ranges::find(finding.details, label, &report::Detail::label);
  return found == finding.details.end() ? "" : found->text;
}

}  // namespace rankwise::failure
