#pragma once

#include "runtime/wrapper/wrapper.hpp"

namespace torch::optim {
class Optimizer;
}  // namespace torch::optim

// What `rankwise check` sees of a C++ program. Outside a check, these functions only run the callback.
namespace rankwise::runtime {

/// Names the modules below `root` and records their parameters, unless that has been done.
void record_model(const Wrapper& root);

Tensors record_call(const Wrapper& wrapper, const Tensors& inputs, const std::function<Tensors()>& call);

/// The position of a stage among those that one microbatch passes through on this rank.
struct StagePlace {
  int microbatch;
  bool trains;
  bool is_first_here;
  bool is_last_here;
  bool ends_model;
};

/// The stages of one rank make one call of the model, which has the microbatch's `arguments`.
Tensors record_stage(const Wrapper& root, const StagePlace& place, const Tensors& arguments,
                     const std::function<Tensors()>& call);

/// Notes that a layer's `inputs` are copies of `outputs`, which autograd's graph does not show.
void record_copies(const Tensors& outputs, const Tensors& inputs);

/// Records the gradients that are about to be clipped. False in a step that the check wants to see without clipping.
bool record_clipping(const Wrapper& root);

/// Records the gradients before `update` and the parameters after it. It ends the process after the check's last step.
void record_step(const Wrapper& root, const torch::optim::Optimizer& optimizer, const std::function<void()>& update);

/// Within its scope, marks carry the number of `block` in their names. With `kTrial` they are dropped.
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

}  // namespace rankwise::runtime
