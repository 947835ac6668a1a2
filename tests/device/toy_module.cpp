// The test device for Python programs, with a backend that behaves as NCCL does. toy.py registers both.

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <pybind11/pybind11.h>

#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "device/toy_device.hpp"

// As torch/csrc/utils/pybind.h declares it.
PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace rankwise::toy {
namespace {

using Tensors = std::vector<at::Tensor>;
using WorkPointer = c10::intrusive_ptr<c10d::Work>;

/// Waiting for it only orders the current stream after the call, and its future is complete at once.
class QueuedWork final : public c10d::Work {
 public:
  QueuedWork(c10::Stream stream, const Tensors& results)
      : device_(stream.device()),
        end_(device_.type()),
        future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device_})) {
    const c10::StreamGuard guard(stream);
    end_.record(stream);
    future_->markCompleted(results);
  }

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    end_.block(current_stream(device_));
    return true;
  }
  bool isCompleted() override { return end_.query(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

 private:
  c10::Device device_;
  c10::Event end_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

Tensors all_on_host(Tensors tensors) {
  std::ranges::transform(tensors, tensors.begin(), on_host);
  return tensors;
}

/// Queues each call of a backend for the CPU on a stream, and returns at once.
class QueuedBackend final : public c10d::Backend {
 public:
  explicit QueuedBackend(c10::intrusive_ptr<c10d::Backend> inner)
      : c10d::Backend(inner->getRank(), inner->getSize()), inner_(std::move(inner)) {}

  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return queue(tensors, options.asyncOp, [=, inner = inner_, data = all_on_host(tensors)]() mutable {
      inner->allreduce(data, options)->wait();
    });
  }

  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return queue(tensors, options.asyncOp, [=, inner = inner_, data = all_on_host(tensors)]() mutable {
      inner->broadcast(data, options)->wait();
    });
  }

  WorkPointer allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                        const c10d::AllgatherOptions& options) override {
    return queue(outputs[0], options.asyncOp,
                 [inner = inner_, to = std::vector<Tensors>{all_on_host(outputs[0])},
                  from = all_on_host(inputs)]() mutable { inner->allgather(to, from)->wait(); });
  }

 private:
  // A synchronous call runs on the current stream and has no Work. The calls of a group run in order.
  WorkPointer queue(const Tensors& results, bool is_async, std::function<void()> call) {
    const c10::Stream current = current_stream(results[0].device());
    own_ = own_ ? own_ : new_stream(current.device());
    c10::Event ready(current.device_type());
    ready.record(current);
    ready.block(*own_);
    enqueue(*own_, std::move(call));
    for (const at::Tensor& result : results) {
      result.record_stream(*own_);
    }
    WorkPointer work = c10::make_intrusive<QueuedWork>(*own_, results);
    if (!is_async) {
      std::exchange(work, {})->wait();
    }
    return work;
  }

  c10::intrusive_ptr<c10d::Backend> inner_;
  std::optional<c10::Stream> own_;
};

void sleep_on_stream(std::int64_t cycles) {
  constexpr std::int64_t kCyclesPerNanosecond = 2;
  enqueue(current_stream(c10::Device(c10::kPrivateUse1)),
          [=] { std::this_thread::sleep_for(std::chrono::nanoseconds(cycles / kCyclesPerNanosecond)); });
}

}  // namespace
}  // namespace rankwise::toy

PYBIND11_MODULE(_toy, module) {
  using namespace rankwise::toy;
  module.def("sleep", &sleep_on_stream);
  module.def("queued", [](c10::intrusive_ptr<c10d::Backend> inner) -> c10::intrusive_ptr<c10d::Backend> {
    return c10::make_intrusive<QueuedBackend>(std::move(inner));
  });
}
