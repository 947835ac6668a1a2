#include "runtime/trainer/optimizer_state.hpp"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

namespace rankwise::parallel {
namespace {

namespace optim = torch::optim;
using State = StateFormat::State;

template <typename Own>
using Accessor = at::Tensor& (Own::*)() noexcept;

template <typename Own>
StateFormat format(std::string name, std::initializer_list<std::pair<const char*, Accessor<Own>>> fields) {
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
  return format<Own>(
      std::move(name),
      {{"exp_avg", &Own::exp_avg}, {"exp_avg_sq", &Own::exp_avg_sq}, {"max_exp_avg_sq", &Own::max_exp_avg_sq}});
}

template <typename Kind>
bool is(const optim::Optimizer& optimizer) {
  return dynamic_cast<const Kind*>(&optimizer) != nullptr;
}

}  // namespace

StateFormat StateFormat::of(const optim::Optimizer& optimizer) {
  if (is<optim::AdamW>(optimizer)) {
    return adam<optim::AdamWParamState>("AdamW");
  }
  if (is<optim::Adam>(optimizer)) {
    return adam<optim::AdamParamState>("Adam");
  }
  if (is<optim::SGD>(optimizer)) {
    return format<optim::SGDParamState>("SGD", {{"momentum_buffer", &optim::SGDParamState::momentum_buffer}});
  }
  if (is<optim::Adagrad>(optimizer)) {
    return format<optim::AdagradParamState>("Adagrad", {{"sum", &optim::AdagradParamState::sum}});
  }
  TORCH_CHECK_VALUE(is<optim::RMSprop>(optimizer),
                    "a checkpoint can hold the state of AdamW, Adam, SGD, Adagrad or RMSprop; for another optimizer, "
                    "use save_weights");
  using Own = optim::RMSpropParamState;
  return format<Own>(
      "RMSprop",
      {{"square_avg", &Own::square_avg}, {"momentum_buffer", &Own::momentum_buffer}, {"grad_avg", &Own::grad_avg}});
}

}  // namespace rankwise::parallel
