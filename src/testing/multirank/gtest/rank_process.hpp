#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace rankwise::testing {

/// What a process that was started as a rank of a test is to do.
struct RankOrders {
  std::filesystem::path folder{};
  std::string test{};
  int rank = 0;
  int world = 0;
};

/// Nothing in any other process. In a rank, the first call, which must come before `main`, sends GoogleTest's results
/// to the rank's journal in place of the terminal.
const std::optional<RankOrders>& rank_orders();

/// Returns when every rank has called it. They take unequal times to load, and equal failures should come together.
void start_together(const RankOrders& orders);

}  // namespace rankwise::testing
