#pragma once

#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "check/driver/check.hpp"
#include "check/driver/diff.hpp"
#include "cli/output.hpp"
#include "failure/links/links.hpp"
#include "failure/run/run.hpp"
#include "failure/run/triage.hpp"
#include "operators/settings.hpp"

// Parsing of the command line.
namespace rankwise::cli {

struct RunRequest {
  failure::RunOptions options;
  bool uses_python = true;                       ///< If false, even a .py script is executed directly.
  std::optional<operators::Settings> operators;  ///< Set by `ops`.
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
  std::vector<std::string> inputs;   ///< The arguments that may name a file which the command or its program reads.
  std::vector<std::string> ignored;  ///< The options of torchrun that were given and have no effect.
};

/// Counts the devices of a kind that torchrun takes in place of a number of ranks.
using DeviceCounter = std::function<int(const std::string& kind)>;

/// `words` are the arguments after the executable's name. Throws Error for bad usage.
Invocation parse_arguments(const std::vector<std::string>& words, const DeviceCounter& count_devices);

}  // namespace rankwise::cli
