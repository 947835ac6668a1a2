#include "runtime/backend/work.hpp"

#include <c10/core/impl/VirtualGuardImpl.h>

#include "base/error.hpp"
#include "runtime/backend/loan.hpp"

namespace rankwise::comm {
namespace {

c10::Stream current_stream(c10::Device device) { return c10::impl::VirtualGuardImpl(device.type()).getStream(device); }

}  // namespace

Work::Work(Facts&& facts, std::shared_ptr<Threads> threads)
    : c10d::Work(facts.rank, facts.type, facts.profiled_as, facts.profiled_inputs),
      outputs_(std::move(facts.outputs)),
      number_(facts.number),
      timeout_(facts.timeout),
      threads_(std::move(threads)) {}

std::optional<c10::Device> Work::accelerator() const {
  return outputs_.empty() || outputs_.front().is_cpu() ? std::nullopt : std::optional(outputs_.front().device());
}

void Work::complete(std::exception_ptr error, int source) {
  source_.store(source, std::memory_order_relaxed);
  if (std::function<void()> callbacks = end(std::move(error))) {
    threads_->post(std::move(callbacks));
  }
}

void Work::complete_in_turn(std::exception_ptr error) {
  if (std::function<void()> callbacks = end(std::move(error))) {
    loan::lend(*threads_, std::move(callbacks));
  }
}

std::function<void()> Work::end(std::exception_ptr error) {
  error = error ? as_backend_error(error) : nullptr;
  if (const std::optional<c10::Device> device = accelerator(); device && !error) {
    ready_.emplace(device->type()).record(current_stream(*device));
  }
  // What `finish` does, under the same lock as the look at the future.
  if (recordFunctionEndCallback_) {
    std::exchange(recordFunctionEndCallback_, nullptr)();
  }
  std::unique_lock lock(mutex_);
  completed_ = true;
  exception_ = std::move(error);
  c10::intrusive_ptr<Work> promised = std::move(promised_);
  succeeded_.store(!exception_ && !promised, std::memory_order_release);
  lock.unlock();
  cv_.notify_all();
  if (!promised) {
    return nullptr;
  }
  return [self = std::move(promised)] { self->settle(*self->future_); };
}

void Work::settle(c10::ivalue::Future& future) {
  if (exception_) {
    return future.setError(exception_);
  }
  order_current_stream();
  future.markCompleted(c10::IValue(outputs_));
}

void Work::hurry() {
  if (errand_ && !origin_.is_inherited() && !hurried_.exchange(true)) {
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
  // A call that has ended may still be lending its turn, perhaps to this very thread.
  if (errand_ && !succeeded_.load(std::memory_order_acquire) && !c10d::Work::isCompleted()) {
    TORCH_CHECK(!origin_.is_inherited(), "a forked child cannot wait for a call of its parent");
    errand_->finish(timeout == kNoTimeout ? std::nullopt : std::optional(timeout));
  }
  if (succeeded_.load(std::memory_order_acquire)) {
    synchronize();
    return true;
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
    const bool ended = completed_;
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
  } catch (const base::Error& cause) {
    return converted(cause);
  } catch (...) {
    return error;
  }
}

}  // namespace rankwise::comm
