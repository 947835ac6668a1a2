#pragma once

#include <optional>
#include <string>

#include "report/report.hpp"
#include "trace/reader.hpp"

// Why some ranks of a run have taken more steps than others.
namespace rankwise {

/// The reason why the steps cannot be paired, if one rank trains more models than another has. That is no fault.
std::optional<std::string> excuse_own_training(const Run& run);

/// The first step that some ranks left out, going on to their next batch while the others updated their weights.
std::optional<Finding> skipped_step(const Run& run);

}  // namespace rankwise
