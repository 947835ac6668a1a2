#include "check/record/clipping.hpp"

#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/record_function.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <map>
#include <set>
#include <string_view>
#include <thread>

namespace rankwise::check {
namespace {

using Tensors = std::vector<at::Tensor>;
using Arguments = c10::ArrayRef<const c10::IValue>;

constexpr double kShrinking = 0x1p-30;

bool is_plain(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers({c10::DispatchKey::Python, c10::DispatchKey::Functionalize,
                                           c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper});
  return tensor.defined() && !tensor.key_set().has_any(kWrappers) && tensor.layout() == at::kStrided &&
         !tensor.is_meta() && !tensor.is_nested() && tensor.has_storage() && tensor.is_floating_point();
}

bool may_be_gradient(const at::Tensor& tensor) {
  return is_plain(tensor) && !tensor.requires_grad() && tensor.numel() > 0 && tensor.is_non_overlapping_and_dense();
}

at::Tensor in_memory_order(const at::Tensor& dense) { return dense.as_strided({dense.numel()}, {1}); }

/// The values that stretches of memory had before they were clipped.
class EarlierValues {
 public:
  struct Values {
    at::Tensor tensor;
    bool is_clamped = false;
  };

  /// A copy of `tensor` on the host, with the earlier values where there are any. Nothing if there are none.
  [[nodiscard]] std::optional<Values> of(const at::Tensor& tensor) const {
    const auto storage = may_be_gradient(tensor) ? storages_.find(key_of(tensor)) : storages_.end();
    std::optional<Values> found;
    for (const Stretch& stretch : storage == storages_.end() ? kNone : storage->second.stretches) {
      const std::int64_t begin = std::max(stretch.begin, tensor.storage_offset());
      if (const std::int64_t count = overlap(stretch, tensor); count > 0) {
        found = found ? found : Values{copy_like(tensor, tensor)};
        found->is_clamped |= stretch.values.is_clamped;
        in_memory_order(found->tensor)
            .narrow(0, begin - tensor.storage_offset(), count)
            .copy_(stretch.values.tensor.narrow(0, begin - stretch.begin, count));
      }
    }
    return found;
  }

  [[nodiscard]] Values of_or_present(const at::Tensor& tensor) const {
    const std::optional<Values> earlier = of(tensor);
    return earlier ? *earlier : Values{copy_like(tensor, tensor)};
  }

  void set(const at::Tensor& tensor, Values values) {
    if (!may_be_gradient(tensor) || values.tensor.sizes() != tensor.sizes()) {
      return;
    }
    erase(tensor);
    if (storages_.size() >= purge_at_) {
      std::erase_if(storages_, [](const auto& entry) { return entry.second.owner.expired(); });
      purge_at_ = (2 * storages_.size()) + 1;
    }
    values.tensor = in_memory_order(copy_like(tensor, values.tensor));
    storages_.try_emplace(key_of(tensor), Storage{tensor.storage().getWeakStorageImpl(), {}})
        .first->second.stretches.push_back({tensor.storage_offset(), std::move(values)});
  }

  void erase(const at::Tensor& tensor) {
    if (const auto storage = is_plain(tensor) ? storages_.find(key_of(tensor)) : storages_.end();
        storage != storages_.end()) {
      // Of a larger stretch, the rest still holds, and a later stretch is laid over it.
      std::erase_if(storage->second.stretches,
                    [&](const Stretch& stretch) { return overlap(stretch, tensor) == stretch.values.tensor.numel(); });
    }
  }

  void clear() { storages_.clear(); }

 private:
  struct Stretch {
    std::int64_t begin = 0;
    Values values;
  };
  struct Storage {
    c10::weak_intrusive_ptr<c10::StorageImpl> owner;  ///< Keeps its address from being used again.
    std::vector<Stretch> stretches;
  };
  inline static const std::vector<Stretch> kNone{};

  static const c10::StorageImpl* key_of(const at::Tensor& tensor) { return tensor.storage().unsafeGetStorageImpl(); }

  static std::int64_t overlap(const Stretch& stretch, const at::Tensor& tensor) {
    const std::int64_t end =
        std::min(stretch.begin + stretch.values.tensor.numel(), tensor.storage_offset() + tensor.numel());
    const bool is_alike = stretch.values.tensor.scalar_type() == tensor.scalar_type();
    return is_alike ? end - std::max(stretch.begin, tensor.storage_offset()) : 0;
  }

  static at::Tensor copy_like(const at::Tensor& model, const at::Tensor& values) {
    return at::empty_strided(model.sizes(), model.strides(), model.options().device(at::kCPU)).copy_(values);
  }

  std::map<const c10::StorageImpl*, Storage> storages_;
  size_t purge_at_ = 1;
};

struct Watch {
  at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;
  std::atomic<std::thread::id> thread{};
  EarlierValues earlier;
  NormRounding rounding;
  bool has_measured = false;
  bool has_seen_clamp = false;
  bool is_disabled = false;
  bool is_inside = false;  ///< An operator that has been dealt with, so the ones that it calls are not.
};

// Never destroyed, since its tensors must not outlive LibTorch's allocator.
Watch& watch() {
  static Watch& instance = *new Watch;
  return instance;
}

/// What to do when an operator has returned.
struct Pending : at::ObserverContext {
  Tensors results;  ///< Empty to take the operator's outputs.
  std::vector<std::optional<EarlierValues::Values>> earlier;
  bool shrinks = false;
  std::vector<LongSum> sums;  ///< One for each result, or none.
};

Tensors tensors_in(const c10::IValue& value) {
  return value.isTensorList() ? value.toTensorVector() : (value.isTensor() ? Tensors{value.toTensor()} : Tensors{});
}

// Whether it is a Python number that is a whole number or the reciprocal of one, as a count of ranks or samples is.
bool is_count(const c10::IValue& factor) {
  const bool is_number =
      factor.isTensor() ? factor.toTensor().unsafeGetTensorImpl()->is_wrapped_number() : factor.isScalar();
  if (!is_number) {
    return false;
  }
  const double value = (factor.isTensor() ? factor.toTensor().item() : factor.toScalar()).toComplexDouble().real();
  const double whole = std::abs(value) >= 1 ? value : 1 / value;
  return std::abs(whole - std::round(whole)) <= 1e-9 * std::abs(whole);
}

std::optional<EarlierValues::Values> before_product(const at::Tensor& source, const c10::IValue& factor) {
  if (!may_be_gradient(source)) {
    return std::nullopt;
  }
  const std::optional<EarlierValues::Values> earlier = watch().earlier.of(source);
  if (earlier) {
    return earlier->is_clamped && is_count(factor) ? std::nullopt : earlier;
  }
  if (!watch().has_measured || is_count(factor)) {
    return std::nullopt;
  }
  if (factor.isTensor()) {
    const at::Tensor& tensor = factor.toTensor();
    if (!is_plain(tensor) || (tensor.numel() == 1 ? tensor.item<double>() == 1 : tensor.numel() >= source.numel())) {
      return std::nullopt;
    }
  }
  return watch().earlier.of_or_present(source);
}

void plan_product(std::string_view name, Arguments arguments, Pending& pending) {
  const bool is_swapped = name == "mul" && arguments[1].isTensor() &&
                          arguments[1].toTensor().dim() > arguments[0].toTensor().dim() &&
                          arguments[1].toTensor().numel() >= arguments[0].toTensor().numel();
  const c10::IValue& factor = arguments[is_swapped ? 0 : 1];
  for (const at::Tensor& source : tensors_in(arguments[is_swapped ? 1 : 0])) {
    pending.earlier.push_back(
        before_product(source, factor.isList() ? factor.toListRef()[pending.earlier.size()] : factor));
  }
}

void plan_clamp(Arguments arguments, Pending& pending) {
  for (const at::Tensor& source : tensors_in(arguments[0])) {
    auto& earlier = pending.earlier.emplace_back();
    if (may_be_gradient(source)) {
      earlier = {watch().earlier.of_or_present(source).tensor, true};
    }
  }
}

void plan_join(Arguments arguments, Pending& pending) {
  Tensors parts = tensors_in(arguments[0]);
  const auto is_clipped = [](const at::Tensor& part) { return watch().earlier.of(part).has_value(); };
  if (std::ranges::any_of(parts, is_clipped) && std::ranges::all_of(parts, is_plain)) {
    std::ranges::for_each(parts, [](at::Tensor& part) {
      part = may_be_gradient(part) ? watch().earlier.of_or_present(part).tensor : part.detach().cpu();
    });
    pending.earlier.emplace_back(EarlierValues::Values{at::cat(parts, arguments[1].toInt())});
  }
}

// Returns whether the operator is one that matters. `name` lacks the namespace, "_foreach_" and a final underscore.
bool plan(std::string_view name, Arguments arguments, Pending& pending) {
  static const std::set<std::string_view> kNorms{"norm", "linalg_vector_norm", "linalg__powsum", "powsum"};
  static const std::set<std::string_view> kReductions{"sum", "mean", "dot", "vdot", "max", "amax", "std", "var"};
  if (kNorms.contains(name) || kReductions.contains(name)) {
    pending.shrinks = std::ranges::any_of(tensors_in(arguments[0]), [&](const at::Tensor& input) {
      return is_plain(input) && !input.requires_grad() && (kNorms.contains(name) || input.numel() > 1);
    });
    watch().has_measured |= pending.shrinks;
    for (const at::Tensor& input : pending.shrinks ? tensors_in(arguments[0]) : Tensors{}) {
      pending.sums.push_back(may_be_gradient(input) ? long_sum(name, input, arguments) : LongSum{});
    }
    return pending.shrinks;
  }
  if (name == "mul" || name == "div") {
    plan_product(name, arguments, pending);
  } else if (name == "clamp" || name == "clamp_min" || name == "clamp_max") {
    plan_clamp(arguments, pending);
  } else if (name == "copy") {
    std::ranges::for_each(tensors_in(arguments[1]),
                          [&](const auto& s) { pending.earlier.push_back(watch().earlier.of(s)); });
  } else if (name == "where" && arguments.size() >= 3 && arguments[1].isTensor() && arguments[2].isTensor()) {
    const auto first = watch().earlier.of(arguments[1].toTensor());
    pending.earlier.push_back(first ? first : watch().earlier.of(arguments[2].toTensor()));
  } else if (name == "cat") {
    plan_join(arguments, pending);
  } else if (name != "zero" && name != "fill") {
    return false;
  }
  return true;
}

std::unique_ptr<at::ObserverContext> enter_operator(const at::RecordFunction& function) {
  Watch& state = watch();
  if (state.thread != std::this_thread::get_id() || state.is_inside || function.inputs().empty() ||
      c10::impl::TorchDispatchModeTLS::any_modes_set()) {
    return nullptr;
  }
  const at::DisableRecordFunctionGuard unobserved;
  const Arguments arguments = function.inputs();
  std::string_view name = function.name();
  // What a rank clipped before a reduction is its own gradient, which the reference has no equal of.
  if (name.starts_with("c10d::")) {
    for (const c10::IValue& argument : arguments) {
      std::ranges::for_each(tensors_in(argument), [&](const at::Tensor& tensor) { state.earlier.erase(tensor); });
    }
  }
  const Tensors first = tensors_in(arguments[0]);
  // A DTensor's operator goes on to call the same one on its local tensor.
  const auto is_wrapper = [](const at::Tensor& t) { return t.defined() && t.key_set().has(c10::DispatchKey::Python); };
  if (!name.starts_with("aten::") || first.empty() || std::ranges::any_of(first, is_wrapper)) {
    return nullptr;
  }
  name.remove_prefix(name.starts_with("aten::_foreach_") ? 15 : 6);
  auto pending = std::make_unique<Pending>();
  if (name.ends_with('_')) {
    name.remove_suffix(1);
    pending->results = first;
  }
  state.is_inside = plan(name, arguments, *pending);
  return state.is_inside ? std::move(pending) : nullptr;
}

void leave_operator(const at::RecordFunction& function, at::ObserverContext* context) {
  auto* pending = static_cast<Pending*>(context);
  if (pending == nullptr) {
    return;
  }
  Watch& state = watch();
  state.is_inside = false;
  const at::DisableRecordFunctionGuard unobserved;
  if (pending->results.empty() && !function.outputs().empty()) {
    pending->results = tensors_in(function.outputs()[0]);
  }
  for (size_t i = 0; i < pending->results.size(); ++i) {
    const at::Tensor& result = pending->results[i];
    if (i < pending->earlier.size() && pending->earlier[i]) {
      state.earlier.set(result, std::move(*pending->earlier[i]));
    } else if (pending->shrinks && state.is_disabled && is_plain(result)) {
      result.variable_data().mul_(kShrinking);
    } else {
      state.earlier.erase(result);
      if (i < pending->sums.size() && is_plain(result)) {
        state.rounding.add(pending->sums[i], result);
      }
    }
  }
}

}  // namespace

void watch_clipping(bool is_on) {
  Watch& state = watch();
  const bool was_on =
      state.thread.exchange(is_on ? std::this_thread::get_id() : std::thread::id()) != std::thread::id();
  if (is_on && state.callback == at::INVALID_CALLBACK_HANDLE) {
    state.callback = at::addGlobalCallback(at::RecordFunctionCallback(enter_operator, leave_operator)
                                               .needsInputs(true)
                                               .needsOutputs(true)
                                               .scopes({at::RecordScope::FUNCTION}));
  } else if (is_on != was_on) {
    is_on ? at::reenableCallback(state.callback) : at::disableCallback(state.callback);
  }
}

void forget_clipping() {
  watch().earlier.clear();
  watch().has_measured = false;
}

std::optional<at::Tensor> unclipped(const at::Tensor& gradient) {
  const at::DisableRecordFunctionGuard unobserved;
  const std::optional<EarlierValues::Values> earlier = watch().earlier.of(gradient);
  watch().has_seen_clamp |= earlier && earlier->is_clamped;
  return earlier ? std::optional(earlier->tensor) : std::nullopt;
}

bool has_seen_clamp() { return watch().has_seen_clamp; }

NormRounding& norm_rounding() { return watch().rounding; }

void disable_clipping(bool is_disabled) { watch().is_disabled = is_disabled; }

}  // namespace rankwise::check
