#include "check/record/draws.hpp"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <algorithm>
#include <array>
#include <map>
#include <span>
#include <thread>

#include "check/record/aten_tensors.hpp"

namespace rankwise::check {
namespace {

struct Origin {
  c10::weak_intrusive_ptr<c10::StorageImpl> owner;  ///< Keeps the map's key, an address, from being reused.
  std::string print;
};

struct DrawState {
  DrawObserver observer;
  at::CallbackHandle draw_callback = at::INVALID_CALLBACK_HANDLE;
  at::CallbackHandle origin_callback = at::INVALID_CALLBACK_HANDLE;
  std::thread::id origin_thread;
  std::map<const c10::StorageImpl*, Origin> origins;
  size_t purge_at = 1;
  std::vector<std::string> prints;
  const c10::StorageImpl* last_allocated = nullptr;
  bool is_in_operator = false;
};

// Never destroyed, since the observer must not outlive Python.
DrawState& draw_state() {
  static DrawState& instance = *new DrawState;
  return instance;
}

thread_local bool is_in_draw = false;

bool has_values(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers({c10::DispatchKey::Python, c10::DispatchKey::Functionalize,
                                           c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper});
  return tensor.defined() && !tensor.key_set().has_any(kWrappers) && tensor.layout() == at::kStrided &&
         !tensor.is_meta() && !tensor.is_nested() && tensor.has_storage() && tensor.numel() > 0;
}

const c10::StorageImpl* storage_of(const at::Tensor& tensor) { return tensor.storage().unsafeGetStorageImpl(); }

bool is_draw(const at::RecordFunction& function) {
  thread_local std::map<std::string, bool, std::less<>> known;
  const std::string_view name = function.name();
  if (const auto found = known.find(name); found != known.end()) {
    return found->second;
  }
  constexpr std::array kWithData{"dropout", "attention", "rnn", "lstm", "gru", "rrelu"};
  const auto handle = c10::Dispatcher::singleton().findOp({std::string(name), function.overload_name()});
  return known[std::string(name)] =
             name.starts_with("aten::") && handle && handle->hasTag(at::Tag::nondeterministic_seeded) &&
             std::ranges::none_of(kWithData, [&](const char* word) { return name.find(word) != name.npos; });
}

std::string fingerprint(const at::Tensor& result) {
  constexpr std::int64_t kValues = 8;
  const at::Tensor first = result.detach().flatten().slice(0, 0, kValues);
  return std::to_string(result.numel()) + ":" + hash_of(local_tensor(first).to_host()).substr(0, 16);
}

std::vector<at::Tensor> tensors_among(std::span<const c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensor()) {
      tensors.push_back(value.toTensor());
    } else if (value.isList()) {
      std::ranges::copy(tensors_among({value.toListRef().data(), value.toListRef().size()}),
                        std::back_inserter(tensors));
    }
  }
  return tensors;
}

// ---- Results

std::unique_ptr<at::ObserverContext> enter_draw(const at::RecordFunction& function) {
  if (is_in_draw || !is_draw(function) || c10::impl::TorchDispatchModeTLS::any_modes_set()) {
    return nullptr;
  }
  is_in_draw = true;
  struct Draw : at::ObserverContext {};
  return std::make_unique<Draw>();
}

void leave_draw(const at::RecordFunction& function, at::ObserverContext* context) {
  if (context == nullptr) {
    return;
  }
  is_in_draw = false;
  const at::DisableRecordFunctionGuard unobserved;
  const std::vector<at::Tensor> results = tensors_among(function.outputs());
  if (const DrawObserver observer = draw_state().observer; observer && results.size() == 1 && has_values(results[0])) {
    observer(function.name(), results[0], fingerprint(results[0]));
  }
}

// ---- Origins

struct PendingOrigin : at::ObserverContext {
  std::vector<at::Tensor> results;  ///< Empty to take the operator's outputs.
  std::string print;
};

void set_origin(const at::Tensor& tensor, const std::string& print) {
  DrawState& state = draw_state();
  if (!print.empty()) {
    if (state.origins.size() >= state.purge_at) {
      std::erase_if(state.origins, [](const auto& entry) { return entry.second.owner.expired(); });
      state.purge_at = (2 * state.origins.size()) + 1;
    }
    state.origins.insert_or_assign(storage_of(tensor), Origin{tensor.storage().getWeakStorageImpl(), print});
  } else if (2 * tensor.nbytes() > tensor.storage().nbytes()) {  // One row of zeros, as for padding, changes little.
    state.origins.erase(storage_of(tensor));
  }
}

std::unique_ptr<at::ObserverContext> enter_for_origin(const at::RecordFunction& function) {
  DrawState& state = draw_state();
  if (state.origin_thread != std::this_thread::get_id() || state.is_in_operator) {
    return nullptr;
  }
  const c10::ArrayRef<const c10::IValue> arguments = function.inputs();
  std::vector<at::Tensor> inputs = tensors_among({arguments.data(), arguments.size()});
  // A DTensor's operator goes on to call the same one on its local tensor.
  if (std::ranges::any_of(inputs, [](auto& t) { return t.defined() && t.key_set().has(c10::DispatchKey::Python); })) {
    return nullptr;
  }
  const std::string_view name = function.name();
  auto pending = std::make_unique<PendingOrigin>();
  if (name.starts_with("c10d::")) {
    pending->results = inputs;
  }
  if (name == "aten::copy_" && !inputs.empty()) {
    inputs.erase(inputs.begin());
  } else if (name == "aten::fill_" || name == "aten::zero_" || name.ends_with("_like") ||
             name.starts_with("aten::new_")) {
    inputs.clear();
  }
  for (auto input = inputs.begin(); input != inputs.end() && pending->print.empty(); ++input) {
    pending->print = origin_of(*input);
  }
  state.is_in_operator = true;
  return pending;
}

void leave_for_origin(const at::RecordFunction& function, at::ObserverContext* context) {
  auto* pending = static_cast<PendingOrigin*>(context);
  if (pending == nullptr) {
    return;
  }
  DrawState& state = draw_state();
  state.is_in_operator = false;
  const at::DisableRecordFunctionGuard unobserved;
  const std::string_view name = function.name();
  state.last_allocated = name == "aten::detach" ? state.last_allocated : nullptr;
  for (const at::Tensor& result : pending->results.empty() ? tensors_among(function.outputs()) : pending->results) {
    if (!has_values(result) || !(result.is_floating_point() || result.is_complex())) {
      continue;
    }
    if (is_draw(function)) {
      pending->print = state.prints.emplace_back(fingerprint(result));
    } else if (name == "aten::empty") {
      state.last_allocated = storage_of(result);
    }
    set_origin(result, pending->print);
  }
}

void set_callback(at::CallbackHandle& handle, bool is_on, at::RecordFunctionCallback callback) {
  if (handle != at::INVALID_CALLBACK_HANDLE) {
    is_on ? at::reenableCallback(handle) : at::disableCallback(handle);
  } else if (is_on) {
    handle = at::addGlobalCallback(callback.needsOutputs(true).scopes({at::RecordScope::FUNCTION}));
  }
}

}  // namespace

void watch_draws(DrawObserver observer) {
  DrawState& state = draw_state();
  state.observer = std::move(observer);
  set_callback(state.draw_callback, state.observer != nullptr, at::RecordFunctionCallback(enter_draw, leave_draw));
}

std::vector<std::string> track_origins(bool is_on) {
  DrawState& state = draw_state();
  state.origin_thread = std::this_thread::get_id();
  state.last_allocated = nullptr;
  set_callback(state.origin_callback, is_on,
               at::RecordFunctionCallback(enter_for_origin, leave_for_origin).needsInputs(true));
  return state.prints;
}

std::string origin_of(const at::Tensor& tensor) {
  const auto& origins = draw_state().origins;
  const auto found = has_values(tensor) ? origins.find(storage_of(tensor)) : origins.end();
  return found == origins.end() ? "" : found->second.print;
}

bool is_unwritten(const at::Tensor& tensor) {
  return has_values(tensor) && storage_of(tensor) == draw_state().last_allocated;
}

}  // namespace rankwise::check
