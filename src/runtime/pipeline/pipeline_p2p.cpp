#include "runtime/pipeline/pipeline_p2p.hpp"

// A message is the length of its header, the header, and the memory of each tensor that has any. For each tensor the
// header has its number of dimensions, or -1 if it is undefined; then its dtype, whether it is on the CPU, whether it
// requires a gradient, its sizes and its strides.
namespace rankwise::runtime {
namespace {

at::Tensor memory_of(const at::Tensor& dense) { return dense.variable_data().as_strided({dense.numel()}, {1}); }

int tag_of(int channel) { return kTiedWeightTag + 1 + channel; }

}  // namespace

Tensors detached_copies(const Tensors& tensors) {
  Tensors copies(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (const at::Tensor& tensor = tensors[i]; tensor.defined()) {
      TORCH_CHECK_VALUE(!tensor.is_quantized() && !tensor.is_nested(),
                        "Pipeline: a layer cannot pass on a tensor that ", "is quantized or nested");
      const at::Tensor values = tensor.detach();
      copies[i] = values.layout() == at::kStrided ? values.clone() : values.to_dense();
      copies[i].requires_grad_(tensor.requires_grad() && at::GradMode::is_enabled());
    }
  }
  return copies;
}

void PipelineP2p::post(const at::Tensor& tensor, int peer, int channel) {
  if (Tensors memory{memory_of(tensor)}; tensor.numel() > 0) {
    pending_sends_.push_back(group_->send(memory, peer, tag_of(channel)));
  }
}

at::Tensor PipelineP2p::receive_into(at::Tensor tensor, int peer, int channel) {
  if (Tensors memory{memory_of(tensor)}; tensor.numel() > 0) {
    group_->recv(memory, peer, tag_of(channel))->wait();
  }
  return tensor;
}

void PipelineP2p::send(Tensors tensors, int peer, int channel) {
  if (peer == group_->getRank()) {
    return to_self_[channel].push_back(std::move(tensors));
  }
  pending_sends_.remove_if([](const auto& work) { return work->isCompleted() && work->wait(); });
  Sizes header;
  for (const at::Tensor& tensor : tensors) {
    header.push_back(tensor.defined() ? tensor.dim() : -1);
    if (tensor.defined()) {
      header.insert(header.end(), {static_cast<int>(tensor.scalar_type()), tensor.is_cpu(), tensor.requires_grad()});
      header.insert(header.end(), tensor.sizes().begin(), tensor.sizes().end());
      header.insert(header.end(), tensor.strides().begin(), tensor.strides().end());
    }
  }
  post(at::scalar_tensor(std::ssize(header), at::kLong), peer, channel);
  post(at::tensor(header), peer, channel);
  for (const at::Tensor& tensor : tensors) {
    tensor.defined() ? post(tensor, peer, channel) : void();
  }
}

Tensors PipelineP2p::receive(int peer, int channel) {
  Tensors tensors;
  if (peer == group_->getRank()) {
    tensors = std::move(to_self_.at(channel).front());
    to_self_[channel].pop_front();
    return tensors;
  }
  const auto length = receive_into(at::empty({}, at::kLong), peer, channel).item<std::int64_t>();
  const at::Tensor header = receive_into(at::empty({length}, at::kLong), peer, channel);
  at::IntArrayRef rest(header.const_data_ptr<std::int64_t>(), length);
  const auto take = [&](size_t count) { return std::exchange(rest, rest.slice(count)).slice(0, count); };
  while (!rest.empty()) {
    const std::int64_t dims = take(1).front();
    at::Tensor& tensor = tensors.emplace_back();
    if (dims >= 0) {
      const at::IntArrayRef attributes = take(3);
      const at::IntArrayRef sizes = take(dims);
      const auto options =
          at::dtype(static_cast<at::ScalarType>(attributes[0])).device(attributes[1] != 0 ? at::kCPU : device_);
      tensor =
          receive_into(at::empty_strided(sizes, take(dims), options), peer, channel).requires_grad_(attributes[2] != 0);
    }
  }
  return tensors;
}

void PipelineP2p::finish() {
  for (; !pending_sends_.empty(); pending_sends_.pop_front()) {
    pending_sends_.front()->wait();
  }
}

}  // namespace rankwise::runtime
