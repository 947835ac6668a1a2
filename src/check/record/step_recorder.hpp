#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_map>

#include "check/steps/step_log.hpp"
#include "check/trace/events.hpp"

namespace rankwise::check {

/// Fills a watched rank's StepLog. A device is waited for only in `end_step`. Not thread-safe.
class StepRecorder {
 public:
  /// Throws Error, as `end_step` does, if the log cannot be written.
  StepRecorder(const std::filesystem::path& folder, int rank, int world) : log_(folder, rank, world) {}

  void add_input(const std::string& model, const at::Tensor& data) { add_value(inputs_, model, data); }
  void add_output(const std::string& module, const at::Tensor& data) { add_value(outputs_, module, data); }

  // A parameter is known by any `key`.
  void begin_backward() { ++passes_; }
  /// The gradient that the last pass left, as this one finds it: cleared, or with these values.
  void clear_gradient(const std::string& key) { gradients_.erase(key); }
  void add_before(const std::string& key, const at::Tensor& data, const std::optional<Placement>& placement);
  /// `data` is a whole gradient.
  void add_own(const std::string& key, const at::Tensor& data);
  void add_reduced(const std::string& key, const at::Tensor& data, const std::optional<Placement>& placement);

  struct Declared {
    std::string group;
    int group_size = 0;
    Reduction reduction = Reduction::kUnknown;
  };
  /// A tensor of the step that `end_step` logs. Only a trained one has a `key`.
  void add_tensor(const std::string& key, const std::string& name, const at::Tensor& data,
                  const std::optional<Placement>& placement, const Declared& declared);
  /// These two belong to the tensor that was added last.
  void add_gradient(const at::Tensor& data, const std::optional<Placement>& placement);
  void add_state(const std::string& name, const at::Tensor& data);
  void end_step(StepRecord record);

 private:
  /// A checksum, or the tensor in which a device is computing it.
  struct PendingChecksum {
    tensor::Checksum known;
    at::Tensor on_device;
  };
  struct Values {
    std::vector<std::pair<std::string, PendingChecksum>> pending;
    std::vector<NamedChecksum> settled;
    std::unordered_map<std::string, size_t> numbers;
    std::string first_nan;
    std::int64_t before_nan = 0;
  };
  struct Gradients {
    std::vector<std::pair<std::int64_t, at::Tensor>> own;  // By the number of the pass.
    tensor::DType own_dtype = tensor::DType::kF32;
    at::Tensor before;
    at::Tensor reduced;
  };
  struct PendingTensor {
    WatchedTensor tensor;
    PendingChecksum value;
    std::optional<PendingChecksum> gradient;
    std::vector<std::pair<std::string, PendingChecksum>> state;
    at::Tensor seen;
    Gradients gradients;
  };
  class HostCopies;

  static PendingChecksum begin_checksum(const at::Tensor& data);
  static void add_value(Values& values, const std::string& name, const at::Tensor& data);
  static void settle(Values& values);
  [[nodiscard]] WatchedTensor settled(const PendingTensor& pending, HostCopies& copies) const;
  at::Tensor sample_of(const at::Tensor& data, const std::optional<Placement>& placement);

  StepLog log_;
  Values inputs_;
  Values outputs_;
  std::int64_t passes_ = 0;
  std::unordered_map<std::string, Gradients> gradients_;
  std::vector<PendingTensor> tensors_;
  /// By device, shape and placement: the local index of each sampled element, and whether it is not held.
  std::map<std::string, std::pair<at::Tensor, at::Tensor>> sampled_;
};

}  // namespace rankwise::check
