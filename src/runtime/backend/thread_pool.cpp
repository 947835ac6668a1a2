#include "runtime/backend/thread_pool.hpp"

#include <system_error>
#include <utility>

namespace rankwise::runtime {

void ThreadPool::post(std::function<void()> job) {
  std::unique_lock lock(mutex_);
  if (stopped_) {
    lock.unlock();
    return job();
  }
  ++begun_;
  jobs_.push_back(std::move(job));
  wake_thread(lock);
}

/// Wakes or starts one thread if jobs are waiting and none is being woken. Releases the lock.
void ThreadPool::wake_thread(std::unique_lock<std::mutex>& lock) {
  const bool needed = !jobs_.empty() && !std::exchange(is_waking_, true);
  const bool wakes = needed && sleepers_ > 0;
  if (needed && !wakes) {
    try {
      ids_.push_back(threads_.emplace_back([self = shared_from_this()] { self->serve(); }).get_id());
    } catch (const std::system_error&) {
      // The system has no more threads, so the job waits for one of the pool's.
      is_waking_ = false;
    }
  }
  lock.unlock();
  if (wakes) {
    posted_.notify_one();
  }
}

void ThreadPool::serve() {
  std::unique_lock lock(mutex_);
  is_waking_ = false;
  while (!jobs_.empty() || !stopped_) {
    if (jobs_.empty()) {
      ++sleepers_;
      posted_.wait(lock);
      --sleepers_;
      is_waking_ = false;
      continue;
    }
    std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    wake_thread(lock);
    job();
    // Destroyed without the lock, since the destructors of its captures may post jobs.
    job = nullptr;
    lock.lock();
    end_one();
  }
}

void ThreadPool::end_one() {
  if (++ended_ == begun_) {
    idle_.notify_all();
  }
}

std::shared_ptr<void> ThreadPool::keep_busy() {
  {
    const std::scoped_lock lock(mutex_);
    ++begun_;
  }
  return {nullptr, [self = shared_from_this()](void* /*nothing*/) {
            const std::scoped_lock lock(self->mutex_);
            self->end_one();
          }};
}

std::optional<std::uint64_t> ThreadPool::await_idle(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  return idle_.wait_until(lock, deadline, [&] { return ended_ == begun_; }) ? std::optional(begun_) : std::nullopt;
}

bool ThreadPool::owns_current_thread() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::count(ids_, std::this_thread::get_id()) > 0;
}

void ThreadPool::stop() {
  std::unique_lock lock(mutex_);
  stopped_ = true;
  posted_.notify_all();
  // Queued jobs may start further threads.
  while (!threads_.empty()) {
    std::vector<std::thread> ending = std::exchange(threads_, {});
    lock.unlock();
    for (std::thread& thread : ending) {
      thread.get_id() == std::this_thread::get_id() ? thread.detach() : thread.join();
    }
    lock.lock();
  }
  ids_.clear();
}

}  // namespace rankwise::runtime
