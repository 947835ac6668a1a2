#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace rankwise::check {

/// What a recorded process is asked to do. python/rankwise/_record/settings.py is the other end.
struct RecordSettings {
  std::filesystem::path out;
  int steps = 3;
  std::int64_t noise_seed = 0;  ///< 0 when it is no noise run.
  int noise_units = 1;
  std::filesystem::path baseline;  ///< Keep only the distances from this trace.
  std::vector<std::string> neighbours;
  std::vector<std::string> include;
  std::vector<std::string> exclude;
  int threads = 0;  ///< 0 leaves PyTorch's choice.
  bool keep_dropout = false;
  bool same_seed = false;    ///< Unseeded ranks draw their weights from one seed.
  bool synchronous = false;  ///< Wait for every collective as soon as it is started.
  double loss_factor = 1;    ///< Multiplies each scalar on which backward() is called.
  double loss_scale = 0;     ///< A cap on a GradScaler's first scale.
  /// How far rounding sets the two sides' clipping norms apart. Without it, a noise run goes by its own.
  std::optional<double> norm_error;
  bool spawns = false;
  bool eager = false;         ///< Compile nothing.
  bool scouting = false;      ///< Keep only what tells when each weight gets a gradient and moves.
  bool looks_ahead = false;   ///< After the last step, run on until training does, to see whether the program ends.
  bool never_trains = false;  ///< The reference ended without training, so stop after `steps` model calls.
  int unclipped_round = -1;   ///< In this round, no norm is over its limit.
  std::filesystem::path replay_file;
};

inline constexpr const char* kSettingsVariable = "RANKWISE_RECORD";

std::string to_text(const RecordSettings& settings);

}  // namespace rankwise::check
