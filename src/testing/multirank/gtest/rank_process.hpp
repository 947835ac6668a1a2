#pragma once

#include <filesystem>
#include <optional>
#include <string>

// The side of a RANKWISE_TEST that runs in each rank's process.
namespace rankwise::testing {

/// What the parent passes to a rank through the environment.
struct RankSettings {
  std::filesystem::path folder{};
  std::string test{};
  int rank = 0;
  int world = 0;
};

/// Empty unless this process is a rank. In a rank, the first call redirects GoogleTest's results from the terminal to
/// the rank's event file, and must come before `main`.
const std::optional<RankSettings>& rank_settings();

/// A barrier before the test's body. Ranks take unequal times to load, and without it a slow rank could be ended before
/// it reaches the failure that the others share.
void wait_for_all_ranks(const RankSettings& settings);

}  // namespace rankwise::testing
