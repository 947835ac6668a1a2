#pragma once

#include <variant>

#include "check/driver/runner.hpp"

// `rankwise check`: runs a program on N ranks and on one, and reports where they first differ.
namespace rankwise::check {

struct CheckOptions {
  Subject actual;
  Subject reference;
  bool has_own_reference = false;  ///< The user gave the reference's command.
  RecordSettings recording;        ///< The user's choices of steps, patterns and dropout.
  bool has_own_steps = false;      ///< The user gave --steps, so no step is added.
  bool exact = false;
  bool sync_init = false;
  bool resumes = false;  ///< Compare a run that is resumed from its first checkpoint with the unbroken one.
  std::vector<std::string> resume_arguments;
  int resume_ranks = 0;                           ///< 0 for as many as before.
  std::vector<std::vector<std::string>> layouts;  ///< For each, the arguments that are added to the actual run.
  std::filesystem::path reference_trace;          ///< If set, it takes the place of the reference's runs.
  std::vector<std::string> command_line;          ///< For the report.
  bool strict = false;
  std::string reference_device;      ///< If empty, that of `recording`.
  process::Environment environment;  ///< From torchrun's flags.
  std::optional<double> hang_seconds;
  std::filesystem::path out;  ///< Empty for a temporary folder.
  std::filesystem::path python;
};

/// Runs both programs as many times as it takes to decide. Throws Error or Interrupted, and leaves no process behind.
/// On several hosts, all but one only get its report.
std::variant<report::Report, LeadersReport> check(const CheckOptions& options, const Progress& progress);

}  // namespace rankwise::check
