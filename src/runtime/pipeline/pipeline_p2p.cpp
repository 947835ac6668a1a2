#include "runtime/trainer/courier.hpp"

// A parcel is the length of its header, the header, and the memory of each tensor that has any. For each tensor the
// header has its number of dimensions, or -1 if it is undefined; then its dtype, whether it is on the CPU, whether it
// requires a gradient, its sizes and its strides.
namespace rankwise::parallel {
namespace {

at::Tensor memory_of(const at::Tensor& dense) { return dense.variable_data().as_strided({dense.numel()}, {1}); }

int tag_of(int channel) { return kTieTag + 1 + channel; }

}  // namespace

Tensors parcel_of(const Tensors& tensors) {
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

void Courier::post(const at::Tensor& tensor, int peer, int channel) {
  if (Tensors memory{memory_of(tensor)}; tensor.numel() > 0) {
    under_way_.push_back(group_->send(memory, peer, tag_of(channel)));
  }
}

at::Tensor Courier::fill(at::Tensor tensor, int peer, int channel) {
  if (Tensors memory{memory_of(tensor)}; tensor.numel() > 0) {
    group_->recv(memory, peer, tag_of(channel))->wait();
  }
  return tensor;
}

void Courier::send(Tensors parcel, int peer, int channel) {
  if (peer == group_->getRank()) {
    return to_self_[channel].push_back(std::move(parcel));
  }
  under_way_.remove_if([](const auto& work) { return work->isCompleted() && work->wait(); });
  Sizes header;
  for (const at::Tensor& tensor : parcel) {
    header.push_back(tensor.defined() ? tensor.dim() : -1);
    if (tensor.defined()) {
      header.insert(header.end(), {static_cast<int>(tensor.scalar_type()), tensor.is_cpu(), tensor.requires_grad()});
      header.insert(header.end(), tensor.sizes().begin(), tensor.sizes().end());
      header.insert(header.end(), tensor.strides().begin(), tensor.strides().end());
    }
  }
  post(at::scalar_tensor(std::ssize(header), at::kLong), peer, channel);
  post(at::tensor(header), peer, channel);
  for (const at::Tensor& tensor : parcel) {
    tensor.defined() ? post(tensor, peer, channel) : void();
  }
}

Tensors Courier::receive(int peer, int channel) {
  Tensors parcel;
  if (peer == group_->getRank()) {
    parcel = std::move(to_self_.at(channel).front());
    to_self_[channel].pop_front();
    return parcel;
  }
  const auto length = fill(at::empty({}, at::kLong), peer, channel).item<std::int64_t>();
  const at::Tensor header = fill(at::empty({length}, at::kLong), peer, channel);
  at::IntArrayRef rest(header.const_data_ptr<std::int64_t>(), length);
  const auto take = [&](size_t count) { return std::exchange(rest, rest.slice(count)).slice(0, count); };
  while (!rest.empty()) {
    const std::int64_t dims = take(1).front();
    at::Tensor& tensor = parcel.emplace_back();
    if (dims >= 0) {
      const at::IntArrayRef facts = take(3);
      const at::IntArrayRef sizes = take(dims);
      const auto options = at::dtype(static_cast<at::ScalarType>(facts[0])).device(facts[1] != 0 ? at::kCPU : device_);
      tensor = fill(at::empty_strided(sizes, take(dims), options), peer, channel).requires_grad_(facts[2] != 0);
    }
  }
  return parcel;
}

void Courier::finish() {
  for (; !under_way_.empty(); under_way_.pop_front()) {
    under_way_.front()->wait();
  }
}

}  // namespace rankwise::parallel
