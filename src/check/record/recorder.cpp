#include "check/record/recorder.hpp"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <nlohmann/json.hpp>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/clock.hpp"
#include "check/judge/tuning.hpp"
#include "check/record/perturb.hpp"
#include "tensor/aten/dtype.hpp"
#include "tensor/compare/distance.hpp"

namespace rankwise::check {
namespace {

// Empty for a dtype that traces do not hold.
std::optional<tensor::DType> stored_dtype(const at::Tensor& tensor) {
  using enum tensor::DType;
  constexpr std::array kStored{kF64, kF32, kF16, kBF16, kI64, kI32, kI16, kI8, kU8, kBool};
  const std::optional<tensor::DType> dtype = tensor::dtype_of(tensor.scalar_type());
  return std::ranges::find(kStored, dtype) == kStored.end() ? std::nullopt : dtype;
}

// Shares no version counter with `tensor`, so a write through it does not trouble autograd.
at::Tensor real_data(const at::Tensor& tensor) {
  const at::Tensor data = tensor.variable_data();
  return data.is_complex() ? at::view_as_real(data.resolve_conj()) : data;
}

// The copy from an accelerator is ordered after the current stream. Rare dtypes are widened without loss.
at::Tensor on_host(const at::Tensor& tensor) {
  at::Tensor host = real_data(tensor).cpu().resolve_neg();
  if (!stored_dtype(host)) {
    host = host.to(host.is_floating_point() ? at::kBFloat16 : at::kLong);
  }
  return host.contiguous();
}

tensor::TensorView view_of(const at::Tensor& host) {
  return {.dtype = stored_dtype(host).value_or(tensor::DType::kU8),
          .shape = host.sizes().vec(),
          .data = static_cast<const std::byte*>(host.const_data_ptr())};
}

bool is_zero(const tensor::TensorView& tensor) {
  std::int64_t index = 0;
  for (const std::int64_t count = tensor.numel(); index < count && tensor.at(index) == 0;) {
    ++index;
  }
  return index == tensor.numel();
}

}  // namespace

Recorder::Recorder(const std::filesystem::path& trace, int rank, int world,
                   std::vector<std::filesystem::path> neighbours, const std::optional<std::filesystem::path>& baseline,
                   bool scouting)
    : store_(trace, std::move(neighbours)), log_(trace, rank, world), scouting_(scouting) {
  if (baseline) {
    const auto twin = *baseline / log_.file().filename();
    baseline_.emplace(Run{.store = TensorStore(*baseline), .world = world, .ranks = {}});
    baseline_->ranks.push_back(std::filesystem::exists(twin) ? read_log(twin) : RankLog{});
  }
}

void Recorder::add_event(const std::string& fields) { log_.append(nlohmann::json::parse(fields)); }

bool Recorder::add_tensor(const std::string& key, const std::string& fields, const at::Tensor& tensor) {
  auto event = nlohmann::json::parse(fields);
  const std::string role = event.at("role");
  if (scouting_ && role != "initial" && role != "gradient" && role != "updated") {
    return false;
  }
  const at::Tensor host = on_host(tensor);
  const tensor::TensorView view = view_of(host);
  const std::string hash = hash_of(view);
  if (std::exchange(hash_by_key_[key], hash) == hash) {
    return false;
  }
  event.update({{"event", "tensor"}, {"key", key}, {"dtype", tensor::code_of(view.dtype)}, {"shape", view.shape}});
  event["hash"] = hash;
  event["time"] = base::unix_seconds();
  if (role == "gradient" && is_zero(view)) {
    event["zero"] = true;
  } else if (role == "updated" && !baseline_ && is_still(event, view)) {
    event["still"] = true;
  }
  if (!baseline_) {
    if (!scouting_ || role == "initial") {
      store_.add(hash, view);
    }
  } else if (const TensorEvent* twin = baseline_->ranks.front().find(key);
             twin != nullptr && !twin->hash.empty() && twin->shape == view.shape) {
    event["distance"] = twin->hash == hash ? tensor::Distance{} : tensor::distance(view, baseline_->open(*twin));
  }
  log_.append(event);
  return true;
}

bool Recorder::is_still(const nlohmann::json& event, const tensor::TensorView& weight) {
  const std::string key = "initial/" + event.at("model").dump() + "/" + event.at("name").get<std::string>();
  if (moved_.contains(key) || !hash_by_key_.contains(key)) {
    return false;
  }
  const Tensor initial = store_.open(hash_by_key_[key]);
  if (initial.shape == weight.shape && !tuning::is_real_change(tensor::distance(weight, initial), weight.dtype)) {
    return true;
  }
  moved_.insert(key);
  return false;
}

void Recorder::require_space(std::uintmax_t bytes) const {
  if (!baseline_) {
    rankwise::require_space(store_.trace(), bytes);
  }
}

void perturb_tensor(const at::Tensor& tensor, const std::string& precision, const std::string& key, std::int64_t seed,
                    int units) {
  const at::Tensor data = real_data(tensor);
  const std::optional<tensor::DType> dtype = stored_dtype(data);
  if (!dtype || !data.is_non_overlapping_and_dense()) {
    return;
  }
  const at::Tensor host = data.cpu();
  perturb(static_cast<std::byte*>(host.mutable_data_ptr()), host.numel(), *dtype, tensor::dtype_from_code(precision),
          XXH3_64bits_withSeed(key.data(), key.size(), static_cast<XXH64_hash_t>(seed)), units);
  if (!data.is_cpu()) {
    data.copy_(host);
  }
}

at::Tensor load_tensor(const std::filesystem::path& file) {
  const Tensor stored = open_stored_tensor(file);
  at::Tensor tensor =
      at::empty(stored.shape, at::TensorOptions().dtype(tensor::scalar_type_of(stored.dtype)).device(at::kCPU));
  std::copy_n(stored.data, stored.bytes(), static_cast<std::byte*>(tensor.mutable_data_ptr()));
  return tensor;
}

}  // namespace rankwise::check
