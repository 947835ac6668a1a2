#pragma once

#include <filesystem>
#include <functional>
#include <vector>

#include "report/report.hpp"

namespace rankwise::failure {

/// Tells the Python ranks of a job to log their training steps in their evidence folders.
inline constexpr const char* kWatchStepsVariable = "RANKWISE_WATCH_STEPS";

/// Whoever judges those logs. Both functions are empty if nobody does.
struct StepWatch {
  using Folders = std::vector<std::filesystem::path>;

  /// Called several times a second. Returns whether a fault has been proved.
  std::function<bool(const Folders&)> poll{};
  /// Adds to the report on the job's processes and calls.
  std::function<void(const Folders&, report::Report&)> conclude{};
};

}  // namespace rankwise::failure
