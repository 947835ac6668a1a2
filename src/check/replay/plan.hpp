#pragma once

#include <nlohmann/json.hpp>

#include "check/align/comparison.hpp"

// Decides what a second run of the reference takes from the ranks, in the form that the recorder reads.
namespace rankwise::check {

inline constexpr const char* kReplayedBatches = "batches";
inline constexpr const char* kReplayedBatchSize = "batch_size";
inline constexpr const char* kReplayedDraws = "draws";
inline constexpr const char* kReplayedHyperparameters = "hyperparameters";
inline constexpr const char* kReplayedLengths = "lengths";
inline constexpr const char* kReplayedRates = "learning_rates";
inline constexpr const char* kReplayedRestarts = "restarts";
inline constexpr const char* kReplayedWeights = "weights";
/// Within kReplayedDraws: the dimension along which to try joining draws of the size that the reference asks for.
inline constexpr const char* kGrowingDim = "growing_dim";
/// Within kReplayedDraws: where a sample has several rows, they are those of one view after another, not consecutive.
inline constexpr const char* kViewsFirst = "views_first";

/// How the reference divides the work of the ranks' data groups: among its own groups, and among `turns` passes for
/// each of theirs, as when a program accumulates over fewer passes on more ranks.
struct Division {
  int turns = 1;
  std::vector<int> groups;  ///< The data group of each rank of the reference.
};

/// Those of `items`, one for each data group of the ranks, that the reference's `rank` takes in its `turn`-th pass.
/// Empty if they do not divide evenly.
template <typename Item>
std::vector<Item> share_of(const std::vector<Item>& items, const Division& division, std::int64_t turn, int rank) {
  const std::int64_t groups = std::ranges::max(division.groups) + 1;
  const std::int64_t shares = groups * division.turns;
  if (std::ssize(items) % shares != 0 || rank >= std::ssize(division.groups)) {
    return {};
  }
  const std::int64_t size = std::ssize(items) / shares;
  const auto begin = items.begin() + (((turn % division.turns * groups) + division.groups[rank]) * size);
  return {begin, begin + size};
}

/// Whose data the reference takes. The last two compare rank 0 with one process, when no joined batch equals all
/// ranks'.
enum class Takes : std::uint8_t { kAllRanks, kFirstRankRepeated, kFirstRankAlone };

struct ReplayOptions {
  std::filesystem::path trace;       ///< The ranks'.
  bool has_other_generator = false;  ///< The reference has drawn other initial weights, or draws on another device.
  Takes takes = Takes::kAllRanks;
};

struct ReplayPlan {
  nlohmann::json replay = nlohmann::json::object();  ///< Empty if nothing need be replayed, or can be.
  std::vector<std::string> neutralised;
  std::string failure;  ///< Why batches that should be joined cannot be, and what to change.
  bool normalises_apart = false;
  bool enlarges_batches = false;  ///< The joined batches have more samples than the reference's own.
};

/// Plans to give the reference what is rightly the ranks' own: their batches, their draws and their batch statistics.
/// Nothing is replayed where that would hide a fault in how the samples are distributed.
ReplayPlan plan_replay(const Comparison& comparison, const ReplayOptions& options);

}  // namespace rankwise::check
