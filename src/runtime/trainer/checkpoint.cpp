#include "runtime/trainer/checkpoint.hpp"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "runtime/trainer/weights.hpp"

namespace rankwise::runtime {
namespace {

namespace optim = torch::optim;
using State = optim::OptimizerParamState;

/// Reads and makes the state that one of LibTorch's optimizers keeps for a parameter.
struct StateFormat {
  struct Field {
    std::string name;
    std::function<at::Tensor&(State&)> of;  ///< Shaped like the parameter, or undefined.
  };

  std::string name;
  std::function<std::unique_ptr<State>()> make;
  std::function<std::int64_t&(State&)> step;  ///< Empty if the optimizer counts no steps.
  std::vector<Field> fields;
};

template <typename Own>
using Accessor = at::Tensor& (Own::*)() noexcept;

template <typename Own>
StateFormat make_format(std::string name, std::initializer_list<std::pair<const char*, Accessor<Own>>> fields) {
  StateFormat result{std::move(name), [] { return std::make_unique<Own>(); }, nullptr, {}};
  if constexpr (requires(Own own) { own.step(); }) {
    result.step = [](State& state) -> std::int64_t& { return static_cast<Own&>(state).step(); };
  }
  for (const auto& field : fields) {
    result.fields.push_back(
        {field.first, [get = field.second](State& state) -> at::Tensor& { return (static_cast<Own&>(state).*get)(); }});
  }
  return result;
}

template <typename Own>
StateFormat adam(std::string name) {
  return make_format<Own>(
      std::move(name),
      {{"exp_avg", &Own::exp_avg}, {"exp_avg_sq", &Own::exp_avg_sq}, {"max_exp_avg_sq", &Own::max_exp_avg_sq}});
}

template <typename Kind>
bool is(const optim::Optimizer& optimizer) {
  return dynamic_cast<const Kind*>(&optimizer) != nullptr;
}

/// Throws c10::ValueError for an optimizer whose state is not known.
StateFormat format_of(const optim::Optimizer& optimizer) {
  if (is<optim::AdamW>(optimizer)) {
    return adam<optim::AdamWParamState>("AdamW");
  }
  if (is<optim::Adam>(optimizer)) {
    return adam<optim::AdamParamState>("Adam");
  }
  if (is<optim::SGD>(optimizer)) {
    return make_format<optim::SGDParamState>("SGD", {{"momentum_buffer", &optim::SGDParamState::momentum_buffer}});
  }
  if (is<optim::Adagrad>(optimizer)) {
    return make_format<optim::AdagradParamState>("Adagrad", {{"sum", &optim::AdagradParamState::sum}});
  }
  TORCH_CHECK_VALUE(is<optim::RMSprop>(optimizer),
                    "a checkpoint can hold the state of AdamW, Adam, SGD, Adagrad or RMSprop; for another optimizer, "
                    "use save_weights");
  using Own = optim::RMSpropParamState;
  return make_format<Own>(
      "RMSprop",
      {{"square_avg", &Own::square_avg}, {"momentum_buffer", &Own::momentum_buffer}, {"grad_avg", &Own::grad_avg}});
}

constexpr std::int64_t kVersion = 1;

using States = std::remove_reference_t<decltype(std::declval<torch::optim::Optimizer>().state())>;

std::string key_of(const StateFormat& format, std::string_view field, std::string_view parameter) {
  return fmt::format("{}/{}/{}", format.name, field, parameter);
}

std::string rates_key(const StateFormat& format) { return format.name + "/learning_rates"; }

at::Tensor number(std::int64_t value) { return at::scalar_tensor(value, at::kLong); }

std::vector<StateEntry> state_of(const NamedParameter& named, const States& states, const StateFormat& format,
                                 const MeshContext& mesh) {
  std::vector<StateEntry> entries;
  std::vector<State*> own;
  for (const Block& block : named.parameter->blocks) {
    const auto found = states.find(block.tensor.unsafeGetTensorImpl());
    if (found == states.end()) {
      return entries;
    }
    own.push_back(found->second.get());
  }
  if (format.step) {
    entries.push_back(entry_of(key_of(format, "step", named.name), number(format.step(*own.front()))));
  }
  for (const StateFormat::Field& field : format.fields) {
    Tensors locals = c10::fmap(own, [&](auto* state) { return field.of(*state); });
    if (locals.front().defined()) {
      entries.push_back(entry_of(key_of(format, field.name, named.name), named.parameter, std::move(locals), mesh));
    }
  }
  return entries;
}

void read_state(States& states, const NamedParameter& named, const Weights& file, const StateFormat& format) {
  if (!file.contains(key_of(format, format.fields.front().name, named.name))) {
    return;
  }
  for (const Block& block : named.parameter->blocks) {
    std::unique_ptr<State> state = format.make();
    if (format.step) {
      format.step(*state) = find_weight(file, key_of(format, "step", named.name), {}).item<std::int64_t>();
    }
    for (const StateFormat::Field& field : format.fields) {
      if (const std::string key = key_of(format, field.name, named.name); file.contains(key)) {
        const at::Tensor& whole = find_weight(file, key, named.parameter->shape);
        field.of(*state) = at::empty_like(block.tensor.variable_data()).copy_(named.parameter->select(whole, block));
      }
    }
    states[block.tensor.unsafeGetTensorImpl()] = std::move(state);
  }
}

}  // namespace

void save_checkpoint(const std::filesystem::path& file, const Wrapper& model, const torch::optim::Optimizer& optimizer,
                     const Progress& progress) {
  const StateFormat format = format_of(optimizer);
  const auto rates = c10::fmap(optimizer.param_groups(), [](const auto& group) { return group.options().get_lr(); });
  std::vector<StateEntry> entries{entry_of("trainer/version", number(kVersion)),
                                  entry_of("trainer/steps", number(progress.steps)),
                                  entry_of("trainer/microbatches", number(model.mesh->options.microbatches)),
                                  entry_of("trainer/steps_at_scale", number(progress.steps_at_scale)),
                                  entry_of("trainer/loss_scale", at::scalar_tensor(progress.loss_scale, at::kDouble)),
                                  entry_of(rates_key(format), at::tensor(rates, at::kDouble))};
  std::ranges::move(entries_of(model), std::back_inserter(entries));
  for (const NamedParameter& named : parameters_of(*model.module, *model.mesh)) {
    add_from_stage(entries, named.parameter->owner(), *model.mesh,
                   [&] { return state_of(named, optimizer.state(), format, *model.mesh); });
  }
  write_entries(file, entries, *model.mesh);
}

Progress load_checkpoint(const std::filesystem::path& file, const Wrapper& model, torch::optim::Optimizer& optimizer) {
  const StateFormat format = format_of(optimizer);
  Progress progress;
  States states;
  at::Tensor rates;
  std::function<void()> load_weights;
  std::string failure;
  try {
    const Weights stored = read_safetensors(file);
    TORCH_CHECK(stored.contains("trainer/version"), "it is no Trainer's checkpoint; for weights, use load_weights");
    const auto scalar = [&](const char* name) { return find_weight(stored, name, {}).item(); };
    TORCH_CHECK(scalar("trainer/version").toLong() == kVersion, "it has version ", scalar("trainer/version").toLong(),
                ", and this release reads version ", kVersion);
    const std::int64_t microbatches = scalar("trainer/microbatches").toLong();
    TORCH_CHECK(!model.mesh->layout_decides_batch || microbatches == model.mesh->options.microbatches, "its steps had ",
                microbatches, " microbatches, and this layout gives them ", model.mesh->options.microbatches,
                "; set MeshOptions::microbatches");
    progress = {scalar("trainer/steps").toLong(), scalar("trainer/loss_scale").toDouble(),
                scalar("trainer/steps_at_scale").toLong()};
    TORCH_CHECK(stored.contains(rates_key(format)), "it was saved with another optimizer than ", format.name);
    rates = find_weight(stored, rates_key(format), {std::ssize(optimizer.param_groups())});
    load_weights = prepare_to_load(stored, model);
    for (const NamedParameter& named : parameters_of(*model.module, *model.mesh)) {
      if (named.parameter->is_on(*model.mesh)) {
        read_state(states, named, stored, format);
      }
    }
  } catch (const c10::Error& error) {
    failure = fmt::format("cannot load {}: {}", file.string(), error.what_without_backtrace());
  }
  model.mesh->share_failure(failure);

  load_weights();
  for (std::int64_t index = 0; auto& group : optimizer.param_groups()) {
    group.options().set_lr(rates[index++].item<double>());
  }
  optimizer.state() = std::move(states);
  return progress;
}

}  // namespace rankwise::runtime
