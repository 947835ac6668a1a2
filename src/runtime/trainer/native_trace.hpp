#pragma once

#include <nlohmann/json.hpp>
#include <set>

#include "check/record/recorder.hpp"

namespace rankwise::parallel {

/// A C++ rank's end of the trace, as `RecordSettings` in src/check asks for it. A failure to write ends the process,
/// since the program might catch an exception and go on with a hole in its trace.
class NativeTrace {
 public:
  explicit NativeTrace(nlohmann::json settings);
  NativeTrace(const NativeTrace&) = delete;
  NativeTrace& operator=(const NativeTrace&) = delete;
  ~NativeTrace();

  void event(const std::string& kind, nlohmann::json fields);
  void tensor(const std::string& key, const at::Tensor& data, nlohmann::json fields);
  void notice(const std::string& name, const std::string& detail = "");

  [[nodiscard]] int steps() const { return settings_["steps"]; }
  [[nodiscard]] bool wants(const std::string& name) const;
  [[nodiscard]] bool is_unclipped_round() const { return settings_["unclipped_round"] == round; }
  [[nodiscard]] bool adds_noise() const { return settings_["noise_seed"] != 0; }

  /// In a noise run, moves the values by rounding units of the dtype `precision`.
  void perturb(const at::Tensor& data, tensor::DType precision, const std::string& key) const;

  /// Ends the log and, once `meet` has let the other ranks end theirs, the process.
  [[noreturn]] void stop(const std::function<void()>& meet);

  int round = 0;

 private:
  void write(const std::function<void(check::Recorder&)>& action);

  nlohmann::json settings_;
  std::optional<check::Recorder> recorder_;
  std::set<std::string> facts_;
};

/// Null unless `rankwise check` or `rankwise record` has started this process.
NativeTrace* native_trace();

}  // namespace rankwise::parallel
