#include "runtime/backend/loan.hpp"

#include <utility>

namespace rankwise::comm::loan {
namespace {

constexpr std::chrono::seconds kPatience{1};

struct Loan {
  const Threads* lender = nullptr;
  std::mutex mutex;  ///< Held during a borrowed call, so that the turn is never taken back in the middle of one.
  std::condition_variable ended;
  bool open = true;
  shm::Clock::time_point due = shm::Clock::now() + kPatience;
};

thread_local Loan* held = nullptr;

Loan* held_from(const Threads& threads) { return held != nullptr && held->lender == &threads ? held : nullptr; }

void end(Loan& loan) {
  const std::scoped_lock lock(loan.mutex);
  loan.open = false;
  loan.ended.notify_one();
}

}  // namespace

void lend(Threads& threads, std::function<void()> callbacks) {
  const auto loan = std::make_shared<Loan>();
  loan->lender = &threads;
  threads.post([loan, callbacks = std::move(callbacks)] {
    Loan* const outer = std::exchange(held, loan.get());
    callbacks();
    held = outer;
    end(*loan);
  });
  std::unique_lock lock(loan->mutex);
  while (loan->open && shm::Clock::now() < loan->due) {
    loan->ended.wait_until(lock, shm::Clock::time_point(loan->due));
  }
  loan->open = false;
}

bool borrow(const Threads& threads, const std::function<void()>& call) {
  Loan* const loan = held_from(threads);
  if (loan == nullptr) {
    return false;
  }
  const std::scoped_lock lock(loan->mutex);
  if (loan->open) {
    call();
    loan->due = shm::Clock::now() + kPatience;
  }
  return loan->open;
}

void give_back(const Threads& threads) {
  if (Loan* const loan = held_from(threads)) {
    end(*loan);
  }
}

}  // namespace rankwise::comm::loan
