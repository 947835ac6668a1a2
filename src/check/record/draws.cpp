#include "check/record/draws.hpp"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <algorithm>
#include <array>
#include <map>
#include <thread>

#include "check/record/aten_tensors.hpp"
#include "check/record/operator_watch.hpp"

namespace rankwise::check {
namespace {

struct DrawState {
  DrawObserver observer;
  std::thread::id origin_thread;
  ByStorage<std::string> origins;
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

bool has_values(const at::Tensor& tensor) { return has_own_storage(tensor) && tensor.numel() > 0; }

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
    state.origins[tensor] = print;
  } else if (2 * tensor.nbytes() > tensor.storage().nbytes()) {  // One row of zeros, as for padding, changes little.
    state.origins.erase(tensor);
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

}  // namespace

void watch_draws(DrawObserver observer) {
  DrawState& state = draw_state();
  state.observer = std::move(observer);
  static OperatorCallback callback(at::RecordFunctionCallback(enter_draw, leave_draw).needsOutputs(true));
  callback.switch_to(state.observer != nullptr);
}

std::vector<std::string> track_origins(bool is_on) {
  DrawState& state = draw_state();
  state.origin_thread = std::this_thread::get_id();
  state.last_allocated = nullptr;
  static OperatorCallback callback(
      at::RecordFunctionCallback(enter_for_origin, leave_for_origin).needsInputs(true).needsOutputs(true));
  callback.switch_to(is_on);
  return state.prints;
}

std::string origin_of(const at::Tensor& tensor) {
  const std::string* print = has_values(tensor) ? draw_state().origins.find(tensor) : nullptr;
  return print == nullptr ? "" : *print;
}

bool is_unwritten(const at::Tensor& tensor) {
  return has_values(tensor) && storage_of(tensor) == draw_state().last_allocated;
}

}  // namespace rankwise::check
