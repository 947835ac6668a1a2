#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "check/check.hpp"
#include "check/diff.hpp"
#include "cli/output.hpp"
#include "links/links.hpp"
#include "run/run.hpp"
#include "run/triage.hpp"

namespace rankwise {

struct RunRequest {
  RunOptions options;
  bool uses_python = true;  ///< Otherwise even a script is executed.
};

struct RecordOptions {
  std::vector<std::string> program;
  RecordSettings settings;
  bool watch = false;
};

struct Invocation {
  /// Holds nothing when help or the version has been printed.
  std::variant<std::monostate, CheckOptions, RunRequest, RecordOptions, DiffOptions, LinksOptions, TriageOptions>
      command;
  Outputs outputs;
  std::vector<std::string> inputs;  ///< The words that may name a file which the command or its program reads.
  bool strict = false;
};

/// `words` follow the name of the executable. Throws Error for bad usage.
Invocation parse_arguments(const std::vector<std::string>& words);

}  // namespace rankwise
