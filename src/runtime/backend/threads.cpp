#include "runtime/backend/threads.hpp"

#include <atomic>
#include <utility>

namespace rankwise::comm {
namespace {

class Deferred final : public Errand, public std::enable_shared_from_this<Deferred> {
 public:
  Deferred(std::shared_ptr<Threads> threads, std::function<void(std::optional<Timeout>)> finish)
      : threads_(std::move(threads)), finish_(std::move(finish)) {}

  void finish(std::optional<Timeout> timeout) override {
    if (!taken_.exchange(true)) {
      std::exchange(finish_, nullptr)(timeout);
    }
  }

  void hurry() override {
    if (!taken_.load()) {
      threads_->post([self = shared_from_this()] { self->finish(std::nullopt); });
    }
  }

 private:
  std::shared_ptr<Threads> threads_;
  std::function<void(std::optional<Timeout>)> finish_;
  std::atomic<bool> taken_{false};
};

}  // namespace

void Threads::post(std::function<void()> job) {
  std::unique_lock lock(mutex_);
  if (stopped_) {
    lock.unlock();
    return job();
  }
  jobs_.push_back(std::move(job));
  if (jobs_.size() > idle_) {
    threads_.emplace_back([self = shared_from_this()] { self->serve(); });
    ++idle_;
  }
  lock.unlock();
  posted_.notify_one();
}

void Threads::stop() {
  std::unique_lock lock(mutex_);
  stopped_ = true;
  std::vector<std::thread> ending = std::exchange(threads_, {});
  lock.unlock();
  posted_.notify_all();
  for (std::thread& thread : ending) {
    thread.get_id() == std::this_thread::get_id() ? thread.detach() : thread.join();
  }
}

void Threads::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    posted_.wait(lock, [&] { return stopped_ || !jobs_.empty(); });
    if (jobs_.empty()) {
      return;
    }
    --idle_;
    {
      const std::function<void()> job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      job();
    }
    lock.lock();
    ++idle_;
  }
}

std::shared_ptr<Errand> deferred(const std::shared_ptr<Threads>& threads,
                                 std::function<void(std::optional<Timeout>)> finish) {
  return std::make_shared<Deferred>(threads, std::move(finish));
}

}  // namespace rankwise::comm
