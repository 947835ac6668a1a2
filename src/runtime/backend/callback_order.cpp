#include "runtime/backend/callback_order.hpp"

#include <utility>

namespace rankwise::runtime {
namespace {

constexpr std::chrono::seconds kIdleLimit{1};

struct Reservation {
  const ThreadPool* pool = nullptr;
  std::mutex mutex;  ///< Held during a call, so that the reservation never expires in the middle of one.
  std::condition_variable ended;
  bool open = true;
  Clock::time_point due = Clock::now() + kIdleLimit;
};

thread_local Reservation* current = nullptr;

Reservation* reservation_in(const ThreadPool& pool) {
  return current != nullptr && current->pool == &pool ? current : nullptr;
}

void end(Reservation& reservation) {
  const std::scoped_lock lock(reservation.mutex);
  reservation.open = false;
  reservation.ended.notify_one();
}

}  // namespace

void run_with_reservation(ThreadPool& pool, std::function<void()> callbacks) {
  const auto reservation = std::make_shared<Reservation>();
  reservation->pool = &pool;
  pool.post([reservation, callbacks = std::move(callbacks)] {
    Reservation* const outer = std::exchange(current, reservation.get());
    callbacks();
    current = outer;
    end(*reservation);
  });
  std::unique_lock lock(reservation->mutex);
  while (reservation->open && Clock::now() < reservation->due) {
    reservation->ended.wait_until(lock, Clock::time_point(reservation->due));
  }
  reservation->open = false;
}

bool use_reservation(const ThreadPool& pool, const std::function<void()>& call) {
  Reservation* const reservation = reservation_in(pool);
  if (reservation == nullptr) {
    return false;
  }
  const std::scoped_lock lock(reservation->mutex);
  if (reservation->open) {
    call();
    reservation->due = Clock::now() + kIdleLimit;
  }
  return reservation->open;
}

void end_reservation(const ThreadPool& pool) {
  if (Reservation* const reservation = reservation_in(pool)) {
    end(*reservation);
  }
}

}  // namespace rankwise::runtime
