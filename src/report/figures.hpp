#pragma once

#include <string>

#include "report/report.hpp"

// The HTML page's figures, as inline SVG that takes its colours from the page's style sheet.
namespace rankwise::report {

/// Each tensor's error against its noise and its limit, in order of execution. Empty when there are no tensors.
std::string render_chart(const Report& report);

/// Where the error lies, with each shard's border and ranks. Empty when the map has no cells.
std::string render_heat_map(const ErrorMap& map);

}  // namespace rankwise::report
