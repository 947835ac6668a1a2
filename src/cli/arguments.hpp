#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "check/check.hpp"
#include "check/diff.hpp"
#include "cli/output.hpp"

namespace rankwise {

struct RecordOptions {
  std::vector<std::string> program;
  RecordSettings settings;
};

struct Invocation {
  /// Holds nothing when help or the version has been printed.
  std::variant<std::monostate, CheckOptions, RecordOptions, DiffOptions> command;
  Outputs outputs;
};

/// `words` follow the name of the executable. Throws Error for bad usage.
Invocation parse_arguments(const std::vector<std::string>& words);

}  // namespace rankwise
