#pragma once

#include "parallel/wrapper.hpp"

namespace torch::optim {
class Optimizer;
}  // namespace torch::optim

// What `rankwise check` sees of a C++ program. Outside a check these only call the function that they are given.
namespace rankwise::parallel {

/// Names the modules below `root` and records their parameters, unless that has been done.
void record_model(const Wrapper& root);

Tensors record_call(const Wrapper& wrapper, const Tensors& inputs, const std::function<Tensors()>& call);

/// Records the gradients before `update` and the parameters after it. It ends the process after the check's last step.
void record_step(const Wrapper& root, const torch::optim::Optimizer& optimizer, const std::function<void()>& update);

/// While it lives, marks are those of one block, or are dropped.
class MarksIn {
 public:
  static constexpr std::int64_t kTrial = -1;

  explicit MarksIn(std::int64_t block);
  MarksIn(const MarksIn&) = delete;
  MarksIn& operator=(const MarksIn&) = delete;
  ~MarksIn();

 private:
  std::optional<std::int64_t> outer_;
};

}  // namespace rankwise::parallel
