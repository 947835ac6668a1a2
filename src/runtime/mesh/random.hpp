#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <c10/util/hash.h>

#include <utility>
#include <vector>

namespace rankwise::parallel {

/// A key that depends on both.
inline std::uint64_t subkey(std::uint64_t key, std::int64_t index) {
  return c10::twang_mix64(c10::twang_mix64(key) ^ static_cast<std::uint64_t>(index));
}

/// Lends out the default generators of the CPU and of `device`, and puts their state back at its end.
class BorrowedGenerators {
 public:
  explicit BorrowedGenerators(c10::Device device) {
    borrow(c10::kCPU);
    if (!device.is_cpu()) {
      borrow(device);
    }
  }
  BorrowedGenerators(const BorrowedGenerators&) = delete;
  BorrowedGenerators& operator=(const BorrowedGenerators&) = delete;

  ~BorrowedGenerators() {
    for (auto& [generator, state] : borrowed_) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(state);
    }
  }

  void seed(std::uint64_t key) {
    for (auto& [generator, state] : borrowed_) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_current_seed(key);
    }
  }

  [[nodiscard]] std::vector<at::Tensor> states() {
    std::vector<at::Tensor> all;
    for (auto& [generator, state] : borrowed_) {
      const std::scoped_lock lock(generator.mutex());
      all.push_back(generator.get_state());
    }
    return all;
  }

  /// Goes on from the `states` with which `tensors` ends, and removes those.
  void take_states(std::vector<at::Tensor>& tensors) {
    for (auto each = borrowed_.rbegin(); each != borrowed_.rend(); ++each, tensors.pop_back()) {
      const std::scoped_lock lock(each->first.mutex());
      each->first.set_state(tensors.back());
    }
  }

 private:
  void borrow(c10::Device device) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    const std::scoped_lock lock(generator.mutex());
    borrowed_.emplace_back(generator, generator.get_state());
  }

  std::vector<std::pair<at::Generator, at::Tensor>> borrowed_;
};

}  // namespace rankwise::parallel
