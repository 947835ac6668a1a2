#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

namespace rankwise::check {

/// The most steps that are recorded, even if the program is to be followed to its end.
inline constexpr int kMostSteps = 10000;

/// Which of a device's streams lag behind the others, in the order of their first use. With `kHost` none can: the host
/// waits for each operator.
enum class StreamDelay : std::uint8_t { kNone, kHost, kEarlierStreams, kLaterStreams };

/// By rank and by pass: a factor for the loss that is computed from that pass.
using LossWeights = std::map<int, std::map<int, double>>;

/// What the driver asks of a recorded process, which receives it as the text of `kSettingsVariable`.
struct RecordSettings {
  std::filesystem::path out;
  int steps = 3;
  std::int64_t noise_seed = 0;  ///< 0 outside a noise run.
  int noise_units = 1;
  std::filesystem::path baseline;       ///< If set, store no tensors, only their distances from this trace's.
  std::vector<std::string> neighbours;  ///< Traces whose tensor files are hard-linked instead of written again.
  std::vector<std::string> include;
  std::vector<std::string> exclude;
  /// Keys of tensors that are stored whole beside their sketches. A key may be a glob.
  std::vector<std::string> whole;
  bool sketches_all = false;  ///< For tests: sketch every matrix, however small.
  int threads = 0;            ///< 0 leaves PyTorch's choice.
  bool keep_dropout = false;
  bool keep_kernels =
      false;  ///< Leave TF32, cuDNN's benchmarking and nondeterministic kernels as the program has them.
  StreamDelay delay = StreamDelay::kNone;  ///< If set, the recorder also avoids waiting for any stream.
  double delay_seconds = 0;                ///< How far one stream is to lag behind the next.
  bool same_seed = false;                  ///< Unseeded ranks draw their weights from one seed.
  bool synchronous = false;                ///< Wait for every collective as soon as it is started.
  double loss_factor = 1;                  ///< Multiplies each scalar on which backward() is called.
  LossWeights loss_weights;                ///< Likewise, for single passes of the actual run.
  double loss_scale = 0;                   ///< A cap on a GradScaler's first scale.
  /// The relative rounding difference between the two runs' clipping norms. If unset, a noise run measures its own.
  std::optional<double> norm_error;
  bool spawns = false;      ///< The ranks are children of the program or of its launcher.
  bool one_device = false;  ///< A program that counts its GPUs finds one.
  int skipped_calls = 0;    ///< This many of the first model calls go unrecorded.
  bool eager = false;       ///< Disable torch.compile.
  /// If set, the backend that stands in for the program's own in torch.compile: "eager" or "aot_eager".
  std::string compile_backend;
  /// If not empty, only these regions are compiled so. With "eager" the others are not compiled, and otherwise only
  /// traced.
  std::vector<std::string> compiled_regions;
  bool ignores_assertions = false;  ///< The program goes on after an assertion that fails once it has called a model.
  std::optional<int> zoomed_step;   ///< If set, judge the operators, and log the results of that step's forward pass.
  bool scouting = false;            ///< Store initial weights, log gradients and updates without values, drop the rest.
  bool looks_ahead = false;         ///< After the last step, run on unrecorded until the program trains again or ends.
  bool never_trains = false;        ///< The reference ended without training, so stop after `steps` model calls.
  int unclipped_iteration = -1;     ///< Clipping by norm is disabled in this iteration.
  std::filesystem::path replay_file;
  bool feeds_rules = false;   ///< Also record draws, samples and each rank's own gradients.
  std::string device;         ///< If set, the device type that stands in for whichever accelerator the program names.
  std::string cache;          ///< If set, a folder for compiled code that all runs of a check share.
  bool to_end = false;        ///< Record long evaluations and saved files too. `steps` is then only a bound.
  bool short_epochs = false;  ///< End each loader's epoch after its first batch.
  std::vector<std::string> overwritten_buffers;  ///< These get arbitrary values once the first step is done.

  // For --resume.
  bool stops_after_checkpoint = false;     ///< Stop one step after the first checkpoint.
  std::vector<std::string> ignored_saves;  ///< The source lines whose files count as no checkpoint.
  /// If not negative, recording begins with the first training pass from this iteration on. The log counts iterations
  /// from there, and steps from `first_step`.
  int first_iteration = -1;
  int first_step = 0;
  double check_began = 0;  ///< In Unix seconds. If set, note whether the program loads a later file.
};

inline constexpr const char* kSettingsVariable = "RANKWISE_RECORD";

/// The settings that go into Manifest::conditions, and the reverse.
nlohmann::json conditions_of(const RecordSettings& settings);
void adopt_conditions(const nlohmann::json& conditions, RecordSettings& settings);

std::string to_text(const RecordSettings& settings);
RecordSettings parse_record_settings(const std::string& text);

}  // namespace rankwise::check
