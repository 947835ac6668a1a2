#pragma once

#include <deque>
#include <list>
#include <map>

#include "runtime/trainer/context.hpp"

namespace rankwise::parallel {

/// Copies with no past, which keep `requires_grad`. They are dense and aligned, as if they had come from another rank.
Tensors parcel_of(const Tensors& tensors);

/// Carries parcels between the stages of a pipeline. Their tensors may differ in number, shape and dtype every time.
class Courier {
 public:
  explicit Courier(const Context& mesh) : group_(mesh.pp), device_(mesh.options.device) {}

  /// Does not wait. Parcels of one channel arrive in order. The peer may be this rank.
  void send(Tensors parcel, int peer, int channel);
  [[nodiscard]] Tensors receive(int peer, int channel);

  /// Waits until all parcels have been received.
  void finish();

 private:
  void post(const at::Tensor& tensor, int peer, int channel);
  at::Tensor fill(at::Tensor tensor, int peer, int channel);

  Group group_;
  c10::Device device_;
  std::map<int, std::deque<Tensors>> to_self_;
  std::list<c10::intrusive_ptr<c10d::Work>> under_way_;
};

}  // namespace rankwise::parallel
