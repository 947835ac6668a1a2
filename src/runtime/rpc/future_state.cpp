#include "runtime/rpc/future_state.hpp"

namespace rankwise::runtime {

void FutureState::succeed(AnyValue value, ReadyEvents ready) {
  value_ = std::move(value);
  ready_ = std::move(ready);
  end();
}

void FutureState::fail(std::exception_ptr error) {
  error_ = std::move(error);
  end();
}

void FutureState::end() {
  std::unique_lock lock(mutex_);
  ended_.store(true);
  std::vector<std::function<void()>> callbacks = std::exchange(callbacks_, {});
  lock.unlock();
  changed_.notify_all();
  for (std::function<void()>& callback : callbacks) {
    context_->pool->post(std::move(callback));
  }
}

const AnyValue& await(FutureState& state) {
  if (!state.ended_.load()) {
    std::unique_lock lock(state.mutex_);
    state.changed_.wait(lock, [&] { return state.ended_.load(); });
  }
  if (state.error_) {
    std::rethrow_exception(state.error_);
  }
  state.ready_.order_current_streams();
  return state.value_;
}

bool has_ended(const FutureState& state) { return state.ended_.load(); }

std::shared_ptr<FutureState> chain(const std::shared_ptr<FutureState>& state,
                                   std::function<AnyValue(const AnyValue&)> next) {
  auto following = std::make_shared<FutureState>(state->context_);
  // The callback and the state keep each other alive until the call ends, which it always does.
  std::function<void()> callback = [state, following, next = std::move(next)] {
    const Devices& devices = state->context_->devices;
    AnyValue value;
    ReadyEvents ready;
    try {
      const auto streams = side_streams(devices);
      value = next(await(*state));
      ready = ReadyEvents(devices, value);
    } catch (...) {
      return following->fail(std::current_exception());
    }
    following->succeed(std::move(value), std::move(ready));
  };
  std::unique_lock lock(state->mutex_);
  if (state->ended_.load()) {
    lock.unlock();
    state->context_->pool->post(std::move(callback));
  } else {
    state->callbacks_.push_back(std::move(callback));
  }
  return following;
}

}  // namespace rankwise::runtime
