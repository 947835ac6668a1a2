#pragma once

#include <nlohmann/json_fwd.hpp>

#include "report/report.hpp"

// A finding in the form that the JSON report gives it, for passing it between processes.
namespace rankwise::report {

nlohmann::json json_of(const Finding& finding);

/// Leaves out what only `triage` and `links` fill in.
Finding parse_finding(const nlohmann::json& fields);

}  // namespace rankwise::report
