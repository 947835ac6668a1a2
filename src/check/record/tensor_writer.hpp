#pragma once

#include <nlohmann/json.hpp>
#include <unordered_map>

#include "check/record/local_tensor.hpp"
#include "check/trace/reader.hpp"
#include "check/trace/settings.hpp"
#include "check/trace/sketching.hpp"

// Turns a rank's tensors into files of the store, whole or as sketches, and into the fields of their events.
namespace rankwise::check {

/// A tensor whose reading has begun.
struct TensorToWrite {
  TensorEvent event;   ///< Has the key, the role, the time, the placement and the names.
  std::string series;  ///< Nothing is written if the last tensor of this series had the same bits.
  nlohmann::json fields;
  std::optional<SketchPlan> plan;
  std::function<tensor::TensorView()> to_host;  ///< Empty if the results of the device are all that is needed.
  std::function<tensor::Sketch()> sketch_on_device;
  std::function<std::string()> hash_on_device;
};

class TensorWriter {
 public:
  explicit TensorWriter(const RecordSettings& settings);

  /// In a noise run, tensors are then not stored, but measured against those of this log of the baseline.
  void open_baseline(const std::filesystem::path& log_name, int world);
  void note_weights(std::uintmax_t bytes);
  void note_own_samples() { policy_.has_own_samples = true; }
  /// About what `write` would store.
  [[nodiscard]] std::uintmax_t bytes_of(Role role, const LocalTensor& values) const;

  /// Starts the work on the tensor's device, if it has one, and does not wait for it.
  [[nodiscard]] TensorToWrite begin(Role role, const std::string& key, nlohmann::json fields, const LocalTensor& values,
                                    const std::string& series) const;
  /// Stores the tensor and returns its event, or nothing if it repeats the last of its series.
  std::optional<nlohmann::json> write(const TensorToWrite& tensor);

 private:
  [[nodiscard]] bool is_kept_whole(const std::string& key) const;
  [[nodiscard]] bool stores(Role role) const;
  tensor::Sketch sketch(const TensorToWrite& tensor, const TensorEvent& event, const StoredValues& values) const;
  bool is_still(const TensorEvent& weight, const StoredValues& values);
  void add_distance(const TensorEvent& event, const StoredValues& values, nlohmann::json& fields) const;

  const RecordSettings settings_;
  Run own_;  // Only its store is used.
  std::optional<Run> baseline_;
  SketchPolicy policy_;
  std::uintmax_t weight_bytes_ = 0;
  std::unordered_map<std::string, std::string> last_hashes_;            // By series.
  std::map<std::pair<int, std::string>, TensorEvent> unmoved_weights_;  // Their initial values, by model and name.
};

}  // namespace rankwise::check
