#include "check/record/step_recorder.hpp"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/record_function.h>
#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "tensor/aten/dtype.hpp"
#include "tensor/strided.hpp"

namespace rankwise::check {
namespace {

constexpr size_t kMostOwnPasses = 4;
constexpr size_t kMostPendingValues = 16384;
constexpr size_t kMostKeptEntries = 65536;

/// Hides the recorder's operators from autograd, autocast, profilers and Python's dispatch modes.
class Unseen {
  c10::impl::ExcludeDispatchKeyGuard keys_{c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset |
                                           c10::python_ks};
  at::DisableRecordFunctionGuard observers_;
};

at::Tensor flattened(const at::Tensor& data) {
  const at::Tensor plain = data.resolve_conj().resolve_neg();
  const at::Tensor real = plain.is_complex() ? at::view_as_real(plain) : plain;
  return real.is_non_overlapping_and_dense() ? real.as_strided({real.numel()}, {1}) : real.contiguous().view(-1);
}

// The digest is a weighted sum of the sums of the rows and the columns of a matrix of its words.
at::Tensor checksum_on_device(const at::Tensor& flat) {
  constexpr std::int64_t kWidth = 1024;
  const at::ScalarType type = flat.element_size() >= 4 ? at::kInt : (flat.element_size() == 2 ? at::kShort : at::kChar);
  const at::Tensor words = flat.view(type);
  const std::int64_t whole_rows = words.numel() / kWidth * kWidth;
  const at::Tensor matrix = words.narrow(0, 0, whole_rows).view({whole_rows / kWidth, kWidth});
  const at::Tensor sums = at::cat({matrix.sum(0, false, type), matrix.sum(1, false, type),
                                   words.narrow(0, whole_rows, words.numel() - whole_rows)})
                              .to(at::kLong);
  const at::Tensor weights = at::arange(1, 2 * sums.numel(), 2, sums.options());
  const at::Tensor digest = (sums * weights * weights * weights).sum();
  if (!flat.is_floating_point() || flat.element_size() == 1) {
    return at::stack({digest, digest * 0});
  }
  const auto [least, most] = flat.aminmax();
  const at::Tensor ends = at::stack({least, most});
  return at::stack({digest, (ends.isnan().to(at::kLong) + ends.isfinite().logical_not()).amax()});
}

// The index in a shard of the element `index` of the flattened whole, or -1.
std::int64_t local_index(const Placement& placement, std::int64_t index) {
  const tensor::Shape position = placement.flat ? tensor::Shape{index} : tensor::unravel(index, placement.whole);
  std::int64_t local = 0;
  for (size_t dim = 0; dim < position.size(); ++dim) {
    std::int64_t size = 0;
    std::int64_t found = -1;
    for (const Range& range : placement.held[dim]) {
      found = position[dim] >= range.start && position[dim] < range.start + range.count
                  ? size + position[dim] - range.start
                  : found;
      size += range.count;
    }
    if (found < 0) {
      return -1;
    }
    local = (local * size) + found;
  }
  return local;
}

std::string text_of(const std::optional<Placement>& placement) {
  return placement ? nlohmann::json(*placement).dump() : "";
}

}  // namespace

/// Copies many small tensors to the host together. They are first all asked for, and then again in the same order.
class StepRecorder::HostCopies {
 public:
  [[nodiscard]] tensor::Checksum checksum(const PendingChecksum& pending) {
    const at::Tensor host = pending.on_device.defined() ? copy_of(pending.on_device) : at::Tensor();
    const auto* words = host.defined() ? host.const_data_ptr<std::int64_t>() : nullptr;
    return words == nullptr
               ? pending.known
               : tensor::Checksum{static_cast<std::uint64_t>(words[0]), static_cast<tensor::Finiteness>(words[1])};
  }

  [[nodiscard]] GradientSample sample(const at::Tensor& sampled) {
    const at::Tensor host = !sampled.defined() || sampled.is_cpu() ? sampled : copy_of(sampled);
    return host.defined() ? GradientSample(host.const_data_ptr<float>(), host.const_data_ptr<float>() + host.numel())
                          : GradientSample{};
  }

  /// Returns whether any was on a device.
  bool copy() {
    for (auto& [kind, batch] : batches_) {
      batch.host = at::cat(batch.tensors).cpu();
    }
    return !batches_.empty();
  }

 private:
  struct Batch {
    std::vector<at::Tensor> tensors;
    at::Tensor host;
    std::int64_t taken = 0;
  };

  at::Tensor copy_of(const at::Tensor& tensor) {
    Batch& batch = batches_[{tensor.device().str(), tensor.scalar_type()}];
    if (!batch.host.defined()) {
      batch.tensors.push_back(tensor);
      return {};
    }
    return batch.host.narrow(0, std::exchange(batch.taken, batch.taken + tensor.numel()), tensor.numel());
  }

  std::map<std::pair<std::string, at::ScalarType>, Batch> batches_;
};

StepRecorder::PendingChecksum StepRecorder::begin_checksum(const at::Tensor& data) {
  const Unseen unseen;
  if (data.numel() == 0) {
    return {};
  }
  const at::Tensor flat = flattened(data);
  if (!flat.is_cpu()) {
    return {.on_device = checksum_on_device(flat)};
  }
  const std::optional<tensor::DType> dtype = tensor::dtype_of(flat.scalar_type());
  return {tensor::checksum_of({dtype.value_or(tensor::DType::kU8),
                               {dtype ? flat.numel() : static_cast<std::int64_t>(flat.nbytes())},
                               static_cast<const std::byte*>(flat.const_data_ptr())})};
}

void StepRecorder::add_value(Values& values, const std::string& name, const at::Tensor& data) {
  values.pending.emplace_back(name, begin_checksum(data));
  if (values.pending.size() >= kMostPendingValues) {
    settle(values);
  }
}

// All calls of a module make one checksum.
void StepRecorder::settle(Values& values) {
  const Unseen unseen;
  HostCopies copies;
  std::ranges::for_each(values.pending, [&](const auto& each) { std::ignore = copies.checksum(each.second); });
  copies.copy();
  for (const auto& [name, pending] : std::exchange(values.pending, {})) {
    const tensor::Checksum checksum = copies.checksum(pending);
    const auto [place, is_new] = values.numbers.try_emplace(name, values.settled.size());
    tensor::Checksum& total =
        (is_new ? values.settled.emplace_back(NamedChecksum{name}) : values.settled[place->second]).checksum;
    total = {(total.digest * 0x100000001B3U) + checksum.digest, std::max(total.worst, checksum.worst)};
    values.first_nan = values.first_nan.empty() && checksum.worst == tensor::Finiteness::kNaN ? name : values.first_nan;
    values.before_nan += values.first_nan.empty() ? 1 : 0;
  }
}

at::Tensor StepRecorder::sample_of(const at::Tensor& data, const std::optional<Placement>& placement) {
  const Unseen unseen;
  if (!data.is_floating_point() || data.numel() == 0 || (placement && !placement->summed_over.empty())) {
    return {};
  }
  if (sampled_.size() > kMostKeptEntries) {
    sampled_.clear();
  }
  auto& [indices, is_absent] = sampled_[fmt::format("{}{}{}", data.device().str(), data.numel(), text_of(placement))];
  if (!indices.defined()) {
    const std::int64_t elements = placement ? tensor::numel_of(placement->whole) : data.numel();
    std::vector<std::int64_t> local;
    for (std::int64_t index = 0; index < elements; index += watched_stride(elements)) {
      local.push_back(placement ? local_index(*placement, index) : index);
    }
    const at::Tensor all = at::tensor(local, at::TensorOptions().dtype(at::kLong).device(at::kCPU)).to(data.device());
    indices = all.clamp_min(0);
    is_absent = all.lt(0);
  }
  return data.take(indices).to(at::kFloat).masked_fill_(is_absent, NAN);
}

void StepRecorder::add_own(const std::string& key, const at::Tensor& data) {
  const at::Tensor sample = sample_of(data, std::nullopt);
  if (!sample.defined()) {
    return;
  }
  if (gradients_.size() > kMostKeptEntries) {
    gradients_.clear();
  }
  const Unseen unseen;
  Gradients& gradients = gradients_[key];
  gradients.own_dtype = tensor::dtype_of(data.scalar_type()).value_or(tensor::DType::kF32);
  auto& own = gradients.own;
  if (!own.empty() && (own.back().second.numel() != sample.numel() || own.back().second.device() != sample.device())) {
    own.clear();
  }
  if (!own.empty() && own.back().first == passes_) {
    own.back().second += sample;
    return;
  }
  own.emplace_back(passes_, sample);
  if (own.size() > kMostOwnPasses) {
    own[0].second += own[1].second;
    own.erase(own.begin() + 1);
  }
}

void StepRecorder::add_before(const std::string& key, const at::Tensor& data,
                              const std::optional<Placement>& placement) {
  gradients_[key].before = sample_of(data, placement);
}

void StepRecorder::add_reduced(const std::string& key, const at::Tensor& data,
                               const std::optional<Placement>& placement) {
  gradients_[key].reduced = sample_of(data, placement);
}

void StepRecorder::add_tensor(const std::string& key, const std::string& name, const at::Tensor& data,
                              const std::optional<Placement>& placement, const Declared& declared) {
  PendingTensor& pending = tensors_.emplace_back(
      PendingTensor{.tensor = {.name = name,
                               .shape = placement ? placement->whole : data.sizes().vec(),
                               .place = placement ? nlohmann::json(*placement).at("held").dump() : "",
                               .group = declared.group,
                               .group_size = declared.group_size,
                               .reduction = declared.reduction,
                               .is_trained = !key.empty()},
                    .value = begin_checksum(data)});
  if (auto found = gradients_.extract(key)) {
    pending.gradients = std::move(found.mapped());
  }
}

void StepRecorder::add_gradient(const at::Tensor& data, const std::optional<Placement>& placement) {
  tensors_.back().gradient = begin_checksum(data);
  tensors_.back().seen = sample_of(data, placement);
}

void StepRecorder::add_state(const std::string& name, const at::Tensor& data) {
  tensors_.back().state.emplace_back(name, begin_checksum(data));
}

WatchedTensor StepRecorder::settled(const PendingTensor& pending, HostCopies& copies) const {
  WatchedTensor tensor = pending.tensor;
  tensor.value = copies.checksum(pending.value);
  tensor.gradient = pending.gradient ? std::optional(copies.checksum(*pending.gradient)) : std::nullopt;
  for (const auto& [name, checksum] : pending.state) {
    tensor.state.push_back({name, copies.checksum(checksum)});
  }
  tensor.seen = copies.sample(pending.seen);
  tensor.before = copies.sample(pending.gradients.before);
  tensor.reduced = copies.sample(pending.gradients.reduced);
  for (const auto& [pass, sample] : pending.gradients.own) {
    tensor.own.push_back({static_cast<int>(std::min<std::int64_t>(passes_ - pass, INT32_MAX)), copies.sample(sample)});
  }
  tensor.own_dtype = pending.gradients.own_dtype;
  return tensor;
}

void StepRecorder::end_step(StepRecord record) {
  const Unseen unseen;
  settle(inputs_);
  settle(outputs_);
  record.inputs = std::exchange(inputs_, {}).settled;
  record.first_nan = outputs_.first_nan;
  record.first_nan_call = outputs_.before_nan;
  record.outputs = std::exchange(outputs_, {}).settled;
  HostCopies copies;
  const auto read = [&](const PendingTensor& pending) { return settled(pending, copies); };
  const std::vector<PendingTensor> tensors = std::exchange(tensors_, {});
  std::ranges::transform(tensors, std::back_inserter(record.tensors), read);
  if (copies.copy()) {
    std::ranges::transform(tensors, record.tensors.begin(), read);
  }
  log_.append(record);
}

}  // namespace rankwise::check
