#include "runtime/rpc/outcome.hpp"

namespace rankwise::rpc {

void Outcome::succeed(Value value, Ready ready) {
  value_ = std::move(value);
  ready_ = std::move(ready);
  end();
}

void Outcome::fail(std::exception_ptr error) {
  error_ = std::move(error);
  end();
}

void Outcome::end() {
  std::unique_lock lock(mutex_);
  ended_.store(true);
  std::vector<std::function<void()>> callbacks = std::exchange(callbacks_, {});
  lock.unlock();
  changed_.notify_all();
  for (std::function<void()>& callback : callbacks) {
    venue_->executor->post(std::move(callback));
  }
}

const Value& await(Outcome& outcome) {
  if (!outcome.ended_.load()) {
    std::unique_lock lock(outcome.mutex_);
    outcome.changed_.wait(lock, [&] { return outcome.ended_.load(); });
  }
  if (outcome.error_) {
    std::rethrow_exception(outcome.error_);
  }
  outcome.ready_.order_current_streams();
  return outcome.value_;
}

bool has_ended(const Outcome& outcome) { return outcome.ended_.load(); }

std::shared_ptr<Outcome> chain(const std::shared_ptr<Outcome>& outcome, std::function<Value(const Value&)> next) {
  auto following = std::make_shared<Outcome>(outcome->venue_);
  // The callback and the outcome keep each other alive until the end, which always comes.
  std::function<void()> callback = [outcome, following, next = std::move(next)] {
    const Devices& devices = outcome->venue_->devices;
    Value value;
    Ready ready;
    try {
      const SideStreams streams(devices);
      value = next(await(*outcome));
      ready = Ready(devices, value);
    } catch (...) {
      return following->fail(std::current_exception());
    }
    following->succeed(std::move(value), std::move(ready));
  };
  std::unique_lock lock(outcome->mutex_);
  if (outcome->ended_.load()) {
    lock.unlock();
    outcome->venue_->executor->post(std::move(callback));
  } else {
    outcome->callbacks_.push_back(std::move(callback));
  }
  return following;
}

}  // namespace rankwise::rpc
