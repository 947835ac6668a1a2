#pragma once

#include <deque>
#include <list>
#include <map>

#include "runtime/mesh/context.hpp"

namespace rankwise::runtime {

/// Detached dense copies that keep `requires_grad`, laid out as if they had come from another rank.
Tensors detached_copies(const Tensors& tensors);

/// Sends lists of tensors between the stages of a pipeline. Their number, shapes and dtypes may differ every time.
class PipelineP2p {
 public:
  explicit PipelineP2p(const MeshContext& mesh) : group_(mesh.pp), device_(mesh.options.device) {}

  /// Does not wait. Messages on one channel arrive in order. The peer may be this rank.
  void send(Tensors tensors, int peer, int channel);
  [[nodiscard]] Tensors receive(int peer, int channel);

  /// Waits until all sent messages have been received.
  void finish();

 private:
  void post(const at::Tensor& tensor, int peer, int channel);
  at::Tensor receive_into(at::Tensor tensor, int peer, int channel);

  Group group_;
  c10::Device device_;
  std::map<int, std::deque<Tensors>> to_self_;
  std::list<c10::intrusive_ptr<c10d::Work>> pending_sends_;
};

}  // namespace rankwise::runtime
