#include "comm/work.hpp"

#include <c10/core/impl/VirtualGuardImpl.h>

#include "tensor/error.hpp"

namespace rankwise::comm {
namespace {

c10::Stream current_stream(c10::Device device) { return c10::impl::VirtualGuardImpl(device.type()).getStream(device); }

}  // namespace

Work::Work(Facts facts, std::shared_ptr<Threads> threads)
    : c10d::Work(facts.rank, facts.type, facts.profiled_as, facts.profiled_inputs),
      outputs_(std::move(facts.outputs)),
      number_(facts.number),
      timeout_(facts.timeout),
      threads_(std::move(threads)) {}

std::optional<c10::Device> Work::accelerator() const {
  return outputs_.empty() || outputs_.front().is_cpu() ? std::nullopt : std::optional(outputs_.front().device());
}

void Work::complete(std::exception_ptr error, int source) {
  error = error ? as_backend_error(error) : nullptr;
  source_.store(source, std::memory_order_relaxed);
  if (const std::optional<c10::Device> device = accelerator(); device && !error) {
    ready_.emplace(device->type()).record(current_stream(*device));
  }
  std::unique_lock lock(mutex_);
  ended_ = true;
  error_ = error;
  c10::intrusive_ptr<Work> promised = std::move(promised_);
  lock.unlock();
  finish(std::move(error));
  if (promised) {
    threads_->post([self = std::move(promised)] { self->settle(*self->future_); });
  }
}

void Work::settle(c10::ivalue::Future& future) {
  if (error_) {
    return future.setError(error_);
  }
  order_current_stream();
  future.markCompleted(c10::IValue(outputs_));
}

void Work::hurry() {
  if (errand_ && !hurried_.exchange(true)) {
    errand_->hurry();
  }
}

bool Work::isCompleted() {
  if (c10d::Work::isCompleted()) {
    return true;
  }
  hurry();
  return false;
}

bool Work::wait(Timeout timeout) {
  if (errand_ && !c10d::Work::isCompleted()) {
    errand_->finish(timeout == kNoTimeout ? std::nullopt : std::optional(timeout));
  }
  c10d::Work::wait(timeout);
  std::unique_lock lock(mutex_);
  const c10::intrusive_ptr<c10::ivalue::Future> future = future_;
  lock.unlock();
  if (future) {
    future->wait();
  }
  return true;
}

void Work::order_current_stream() {
  if (ready_) {
    ready_->block(current_stream(*accelerator()));
  }
}

void Work::synchronize() {
  order_current_stream();
  c10d::Work::synchronize();
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  std::unique_lock lock(mutex_);
  if (!future_) {
    const std::optional<c10::Device> device = accelerator();
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                       device ? std::vector{*device} : std::vector<c10::Device>());
    const bool ended = ended_;
    promised_ = ended ? nullptr : c10::intrusive_ptr<Work>::reclaim_copy(this);
    lock.unlock();
    ended ? settle(*future_) : hurry();
  }
  return future_;
}

std::exception_ptr as_backend_error(const std::exception_ptr& error) {
  const auto converted = [](const std::exception& cause) {
    return std::make_exception_ptr(c10::DistBackendError(cause.what(), /*backtrace=*/nullptr));
  };
  try {
    std::rethrow_exception(error);
  } catch (const shm::PeerError& cause) {
    return converted(cause);
  } catch (const shm::Disagreement& cause) {
    return converted(cause);
  } catch (const Error& cause) {
    return converted(cause);
  } catch (...) {
    return error;
  }
}

}  // namespace rankwise::comm
