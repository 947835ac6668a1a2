#include "runtime/backend/work.hpp"

#include "base/error.hpp"
#include "runtime/backend/callback_order.hpp"
#include "runtime/backend/staging.hpp"

namespace rankwise::runtime {

Work::Work(Params&& params, std::shared_ptr<ThreadPool> pool)
    : c10d::Work(params.rank, params.type, params.profiled_as, params.profiled_inputs),
      outputs_(std::move(params.outputs)),
      number_(params.number),
      timeout_(params.timeout),
      pool_(std::move(pool)) {}

std::optional<c10::Device> Work::accelerator() const {
  return outputs_.empty() || outputs_.front().is_cpu() ? std::nullopt : std::optional(outputs_.front().device());
}

void Work::complete(std::exception_ptr error, int source) {
  source_.store(source, std::memory_order_relaxed);
  if (std::function<void()> callbacks = end(std::move(error))) {
    pool_->post(std::move(callbacks));
  }
}

void Work::complete_in_order(std::exception_ptr error) {
  if (std::function<void()> callbacks = end(std::move(error))) {
    run_with_reservation(*pool_, std::move(callbacks));
  }
}

std::function<void()> Work::end(std::exception_ptr error) {
  error = error ? as_backend_error(error) : nullptr;
  if (const std::optional<c10::Device> device = accelerator(); device && !error) {
    ready_.emplace(device->type()).record(current_stream(*device));
  }
  // Repeats c10d::Work::finish, so that completing and checking for a future happen under one lock.
  if (recordFunctionEndCallback_) {
    std::exchange(recordFunctionEndCallback_, nullptr)();
  }
  std::unique_lock lock(mutex_);
  completed_ = true;
  exception_ = std::move(error);
  c10::intrusive_ptr<Work> self_reference = std::move(self_);
  succeeded_.store(!exception_ && !self_reference, std::memory_order_release);
  lock.unlock();
  cv_.notify_all();
  if (!self_reference) {
    return nullptr;
  }
  return [self = std::move(self_reference)] { self->complete_future(*self->future_); };
}

void Work::complete_future(c10::ivalue::Future& future) {
  if (exception_) {
    return future.setError(exception_);
  }
  order_current_stream();
  future.markCompleted(c10::IValue(outputs_));
}

void Work::expedite() {
  if (pending_ && !fork_detector_.is_inherited() && !expedited_.exchange(true)) {
    pending_->expedite();
  }
}

bool Work::isCompleted() {
  if (c10d::Work::isCompleted()) {
    return true;
  }
  expedite();
  return false;
}

bool Work::wait(Timeout timeout) {
  // An ended call may still occupy the queue for its callbacks, and this thread may be running one of them.
  if (pending_ && !succeeded_.load(std::memory_order_acquire) && !c10d::Work::isCompleted()) {
    TORCH_CHECK(!fork_detector_.is_inherited(), "a forked child cannot wait for a call of its parent");
    pending_->finish(timeout == kNoTimeout ? std::nullopt : std::optional(timeout));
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
    self_ = ended ? nullptr : c10::intrusive_ptr<Work>::reclaim_copy(this);
    lock.unlock();
    ended ? complete_future(*future_) : expedite();
  }
  return future_;
}

std::exception_ptr as_backend_error(const std::exception_ptr& error) {
  const auto converted = [](const std::exception& cause) {
    return std::make_exception_ptr(c10::DistBackendError(cause.what(), /*backtrace=*/nullptr));
  };
  try {
    std::rethrow_exception(error);
  } catch (const PeerError& cause) {
    return converted(cause);
  } catch (const Disagreement& cause) {
    return converted(cause);
  } catch (const base::Error& cause) {
    return converted(cause);
  } catch (...) {
    return error;
  }
}

}  // namespace rankwise::runtime
