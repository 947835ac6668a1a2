#pragma once

#include <filesystem>
#include <functional>
#include <vector>

#include "failure/run/step_watch.hpp"
#include "report/report.hpp"

namespace rankwise::failure {

struct TriageOptions {
  std::vector<std::filesystem::path> paths{};
  /// A job counts as hung if its ranks wait and have made no call for this long. 0 means never.
  double hang_seconds = 10;
  StepWatch steps{};
  int launch = 0;  ///< Which of the launches in the folders to report, from 1. 0 is the last.
};

/// Names the first point of failure from a job's logs, evidence folders or Flight Recorder dumps. Only the last
/// need Python. Throws Error for input that it cannot read.
report::Report triage(const TriageOptions& options, const std::function<std::filesystem::path()>& find_python);

}  // namespace rankwise::failure
