#pragma once

#include "check/driver/check.hpp"

namespace rankwise::check {

/// A recording that --reference-trace names, with the noise runs beside it.
struct KeptReference {
  std::filesystem::path folder;
  std::vector<std::pair<std::vector<Run>, int>> noise;  ///< With the units of each.
  int replayed_ranks = 0;                               ///< The ranks whose data it was given, if any.

  /// Also makes `settings` those of the recording. Throws Error if it is none, or does not suit the options.
  static KeptReference open(const CheckOptions& options, RecordSettings& settings);
};

/// The keys that a check adds to Manifest::conditions.
inline constexpr const char* kNoiseUnits = "noise_units";
inline constexpr const char* kReplayedRanks = "replayed_ranks";
inline constexpr const char* kIsRestarted = "restarted";

/// Throws Error if making the output folder would replace the kept reference.
void require_apart(const CheckOptions& options);

}  // namespace rankwise::check
