#pragma once

#include <filesystem>

#include "check/driver/runner.hpp"

namespace rankwise::check {

struct CheckOptions {
  Subject actual;
  Subject reference;
  bool has_own_reference = false;  ///< The user gave the reference's command.
  RecordSettings recording;        ///< Only the user's choices: steps, patterns and dropout.
  bool has_own_steps = false;      ///< The user gave their number, so none is added.
  bool exact = false;
  bool sync_init = false;
  std::optional<double> hang_seconds;
  std::filesystem::path out;  ///< Empty for a temporary folder.
  std::filesystem::path python;
};

/// Runs both programs, and as many more times as it takes to decide. Throws Error or Interrupted, leaving no process.
report::Report check(const CheckOptions& options, const Progress& progress);

}  // namespace rankwise::check
