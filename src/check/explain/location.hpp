#pragma once

#include "check/judge/judged_pair.hpp"

namespace rankwise::check {

/// Says where in a wrong tensor its error lies. Sketches show its rows or its columns, and give no map.
void add_location(const JudgedPair& judged, report::Finding& finding);

}  // namespace rankwise::check
