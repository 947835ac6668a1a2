#pragma once

#include <torch/nn/module.h>

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <tuple>

#include "rankwise/mesh.hpp"

namespace rankwise {
namespace runtime {

struct ParallelFactory;
struct Wrapper;
using Tensors = std::vector<at::Tensor>;
using Forward = std::function<Tensors(const Tensors&)>;

Tensors call_wrapped(Wrapper& wrapper, Tensors inputs, const Forward& forward);

/// Visits a tensor, or those in an optional, a vector or a tuple, at any depth.
template <typename Value, typename Visit>
void for_each_tensor(Value& value, const Visit& visit) {
  if constexpr (std::is_same_v<Value, at::Tensor>) {
    visit(value);
  } else if constexpr (std::is_same_v<Value, std::optional<at::Tensor>>) {
    value ? visit(*value) : void();
  } else if constexpr (std::is_same_v<Value, Tensors>) {
    std::ranges::for_each(value, visit);
  } else if constexpr (requires { std::tuple_size<Value>::value; }) {
    std::apply([&](auto&... each) { (for_each_tensor(each, visit), ...); }, value);
  }
}

template <typename Value>
Tensors tensors_in(Value& value) {
  Tensors tensors;
  for_each_tensor(value, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  return tensors;
}

}  // namespace runtime

/// Whole tensors by the names that the unwrapped model gives them.
using Weights = std::map<std::string, at::Tensor>;

/// Maps a safetensors file. The tensors are read-only, and take memory only as they are read.
[[nodiscard]] Weights read_safetensors(const std::filesystem::path& file);

/// The base of all wrappers of parallel.hpp. Copies share one wrapper, which must live for as long as its module is
/// used. Every rank of the mesh must make the same calls, except to `parameters`.
class AnyParallel {
 public:
  /// The tensors for this rank's optimizer: its blocks and shards, with a tied weight listed once.
  [[nodiscard]] std::vector<at::Tensor> parameters() const;

  /// Copies of the parameters and buffers, on every rank.
  [[nodiscard]] Weights gather_weights() const;
  [[nodiscard]] Weights gather_gradients() const;

  /// Takes every parameter and buffer from `weights`, or none if one is missing or has another shape.
  void load_weights(const Weights& weights) const;

  /// The mesh's first rank writes one safetensors file, a tensor at a time, and publishes it atomically.
  void save_weights(const std::filesystem::path& file) const;

 protected:
  AnyParallel() = default;
  AnyParallel(std::shared_ptr<torch::nn::Module> module, const Mesh& mesh);

 private:
  friend struct runtime::Wrapper;
  friend class Pipeline;
  template <typename>
  friend class Parallel;

  [[nodiscard]] runtime::Wrapper& wrapper() const;

  std::shared_ptr<runtime::Wrapper> wrapper_;
};

/// A module under some kinds of parallelism. Call it in place of the module's `forward`.
template <typename Module>
class Parallel : public AnyParallel {
 public:
  /// Empty, for a member that is assigned later.
  Parallel() = default;

  Module* operator->() const { return module_.get(); }
  [[nodiscard]] const std::shared_ptr<Module>& ptr() const { return module_; }

  /// The arguments are copied.
  template <typename... Arguments>
  auto operator()(Arguments... arguments) const {
    const auto forward = [&](auto&... each) { return module_->forward(each...); };
    std::tuple<Arguments...> given(std::move(arguments)...);
    std::optional<decltype(std::apply(forward, given))> result;
    const runtime::Tensors outputs =
        runtime::call_wrapped(wrapper(), runtime::tensors_in(given), [&](const runtime::Tensors& inputs) {
          replace_in(given, inputs);
          return runtime::tensors_in(result.emplace(std::apply(forward, given)));
        });
    // `result` is not used for a single tensor, because an embedding's own `forward` is never called.
    if constexpr (std::is_same_v<decltype(result), std::optional<at::Tensor>>) {
      return outputs.front();
    } else {
      replace_in(*result, outputs);
      return *std::move(result);
    }
  }

 private:
  friend struct runtime::ParallelFactory;
  Parallel(std::shared_ptr<Module> module, const Mesh& mesh) : AnyParallel(module, mesh), module_(std::move(module)) {}

  template <typename Value>
  static void replace_in(Value& value, const runtime::Tensors& tensors) {
    auto next = tensors.begin();
    runtime::for_each_tensor(value, [&](at::Tensor& tensor) { tensor = *next++; });
  }

  std::shared_ptr<Module> module_;
};

}  // namespace rankwise
