#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "check/driver/check.hpp"
#include "check/driver/diff.hpp"
#include "cli/output.hpp"
#include "failure/links/links.hpp"
#include "failure/run/run.hpp"
#include "failure/run/triage.hpp"

namespace rankwise::cli {

struct RunRequest {
  failure::RunOptions options;
  bool uses_python = true;  ///< Otherwise even a script is executed.
};

struct RecordOptions {
  std::vector<std::string> program;
  check::RecordSettings settings;
  bool watch = false;
};

struct Invocation {
  /// Holds nothing when help or the version has been printed.
  std::variant<std::monostate, check::CheckOptions, RunRequest, RecordOptions, check::DiffOptions,
               failure::LinksOptions, failure::TriageOptions>
      command;
  Outputs outputs;
  std::vector<std::string> inputs;  ///< The words that may name a file which the command or its program reads.
  bool strict = false;
};

/// `words` follow the name of the executable. Throws Error for bad usage.
Invocation parse_arguments(const std::vector<std::string>& words);

}  // namespace rankwise::cli
