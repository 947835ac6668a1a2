#pragma once

#include <optional>
#include <string>

#include "check/trace/reader.hpp"
#include "report/report.hpp"

// Why some ranks of a run have taken more steps than others.
namespace rankwise::check {

/// The reason why the steps cannot be paired, if one rank trains more models than another has. That is no fault.
std::optional<std::string> excuse_own_training(const Run& run);

/// The first step that some ranks left out, going on to their next batch while the others updated their weights.
std::optional<report::Finding> skipped_step(const Run& run);

}  // namespace rankwise::check
