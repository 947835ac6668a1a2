#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "check/trace/reader.hpp"
#include "check/trace/writer.hpp"

namespace at {
class Tensor;
}  // namespace at

namespace rankwise::check {

/// Writes one rank's events and tensors to a trace. Not thread-safe. Throws Error when it cannot write.
class Recorder {
 public:
  /// With a `baseline` trace it keeps no tensors, only their distances from that trace's. When `scouting` it keeps
  /// the initial weights, logs gradients and updates without keeping them, and leaves out the rest.
  Recorder(const std::filesystem::path& trace, int rank, int world, std::vector<std::filesystem::path> neighbours,
           const std::optional<std::filesystem::path>& baseline, bool scouting);

  /// `fields` is a JSON object.
  void add_event(const std::string& fields);

  /// Logs a dense tensor on any device. Returns false, and logs nothing, if `key` already has these bits.
  bool add_tensor(const std::string& key, const std::string& fields, const at::Tensor& tensor);

  void require_space(std::uintmax_t bytes) const;

 private:
  bool is_still(const nlohmann::json& event, const tensor::TensorView& weight);

  TensorStore store_;
  EventLog log_;
  std::optional<Run> baseline_;
  bool scouting_;
  std::unordered_map<std::string, std::string> hash_by_key_;
  std::unordered_set<std::string> moved_;
};

/// Moves a tensor's values by rounding units of `precision` (a safetensors code), unseen by autograd.
/// The moves depend on `key`, `seed` and the position alone, so a recomputation gets the same ones.
void perturb_tensor(const at::Tensor& tensor, const std::string& precision, const std::string& key, std::int64_t seed,
                    int units);

/// A copy, on the CPU, of the tensor in a file of a trace.
at::Tensor load_tensor(const std::filesystem::path& file);

}  // namespace rankwise::check
