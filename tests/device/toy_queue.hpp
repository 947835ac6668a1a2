#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

namespace rankwise::toy {

/// A stream: a thread that runs steps in order. Never destroyed. Thread-safe.
class Queue {
 public:
  /// A position in a queue, which implements a recorded event.
  struct Mark {
    Queue* queue;
    std::shared_future<void> reached;

    void synchronize() const {
      queue->change([&] { ++queue->waiters_; });
      reached.wait();
      queue->change([&] { --queue->waiters_; });
    }
  };

  Queue() {
    std::thread([this] { run(); }).detach();
  }

  void push(std::function<void()> step) {
    change([&] { steps_.push_back(std::move(step)); });
  }

  Mark mark() {
    const auto promise = std::make_shared<std::promise<void>>();
    Mark mark{this, promise->get_future().share()};
    push([promise] { promise->set_value(); });
    return mark;
  }

  void wait_for(const std::shared_future<void>& point) {
    push([this, point] {
      change([&] { waiting_for_ = point; });
      point.wait();
      change([&] { waiting_for_ = {}; });
    });
  }

  void settle() {
    await([&] { return steps_.empty() || (waiting_for_.valid() && !has_passed(waiting_for_)); });
  }

  void await_waiter() {
    await([&] { return waiters_ > 0; });
  }

  static bool has_passed(const std::shared_future<void>& point) {
    return point.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

 private:
  void change(const std::function<void()>& how) {
    const std::scoped_lock lock(mutex_);
    how();
    changed_.notify_all();
  }

  void await(const std::function<bool()>& condition) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, condition);
  }

  // A step keeps its place while it runs, so an empty queue is an idle one.
  void run() {
    while (true) {
      await([&] { return !steps_.empty(); });
      std::function<void()> step;
      change([&] { step.swap(steps_.front()); });
      step();
      step = nullptr;
      change([&] { steps_.pop_front(); });
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> steps_;
  std::shared_future<void> waiting_for_;
  int waiters_ = 0;
};

}  // namespace rankwise::toy
