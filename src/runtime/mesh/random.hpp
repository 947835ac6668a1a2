#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <c10/util/hash.h>

#include <utility>
#include <vector>

// Random numbers that do not depend on the layout.
namespace rankwise::runtime {

/// Derives an independent seed from a seed and an index.
inline std::uint64_t subkey(std::uint64_t key, std::int64_t index) {
  return c10::twang_mix64(c10::twang_mix64(key) ^ static_cast<std::uint64_t>(index));
}

/// Lets its owner seed the default generators of the CPU and of `device`, and restores their state when destroyed.
class GeneratorGuard {
 public:
  explicit GeneratorGuard(c10::Device device) {
    save(c10::kCPU);
    if (!device.is_cpu()) {
      save(device);
    }
  }
  GeneratorGuard(const GeneratorGuard&) = delete;
  GeneratorGuard& operator=(const GeneratorGuard&) = delete;

  ~GeneratorGuard() {
    for (auto& [generator, state] : saved_) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(state);
    }
  }

  void seed(std::uint64_t key) {
    for (auto& [generator, state] : saved_) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_current_seed(key);
    }
  }

  [[nodiscard]] std::vector<at::Tensor> states() {
    std::vector<at::Tensor> all;
    for (auto& [generator, state] : saved_) {
      const std::scoped_lock lock(generator.mutex());
      all.push_back(generator.get_state());
    }
    return all;
  }

  /// Removes the result of `states` from the end of `tensors`, and sets the generators to it.
  void take_states(std::vector<at::Tensor>& tensors) {
    for (auto each = saved_.rbegin(); each != saved_.rend(); ++each, tensors.pop_back()) {
      const std::scoped_lock lock(each->first.mutex());
      each->first.set_state(tensors.back());
    }
  }

 private:
  void save(c10::Device device) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::scoped_lock lock(generator.mutex());
    saved_.emplace_back(generator, generator.get_state());
  }

  std::vector<std::pair<at::Generator, at::Tensor>> saved_;
};

}  // namespace rankwise::runtime
