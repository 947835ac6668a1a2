#include "failure/collectives/watch/watched_work.hpp"

#include <torch/version.h>

#include <algorithm>
#include <map>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <utility>

#include "base/clock.hpp"
#include "failure/collectives/watch/races.hpp"

namespace rankwise::failure {
namespace {

using Flights = std::vector<std::shared_ptr<Flight>>;
using Future = c10::ivalue::Future;

thread_local std::map<std::int64_t, Flights> batches;

void land(const Flights& flights, int source = kEveryone) {
  for (const auto& flight : flights) {
    release(*flight);
    flight->land(source);
  }
}

void land_unseen(const Flights& flights) {
  std::ranges::for_each(flights, &Flight::expose);
  land(flights);
}

void fail(const Flights& flights, const std::exception_ptr& error) {
  std::string text;
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& thrown) {
    text = thrown.what();
  } catch (...) {
    text = "an exception of unknown type";
  }
  for (const auto& flight : flights) {
    release(*flight);
    flight->fail(text);
  }
}

void end_with(const Flights& flights, const Future& future) {
  future.hasError() ? fail(flights, future.exception_ptr()) : land(flights);
}

class WatchedWork final : public c10d::Work {
 public:
  WatchedWork(c10::intrusive_ptr<c10d::Work> inner, Flights flights)
      : c10d::Work(-1, inner->retrieveOpType()), inner_(std::move(inner)), flights_(std::move(flights)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    const Unseen unseen;  // Gloo copies some results into place here.
    std::ranges::for_each(flights_, &Flight::block);
    bool is_done = false;
    try {
      is_done = inner_->wait(timeout);
    } catch (const std::exception&) {
      fail(flights_, std::current_exception());
      throw;
    }
    if (!is_done) {
      std::ranges::for_each(flights_, &Flight::expose);
    }
    land(flights_, source());
    unregister();
    return is_done;
  }

  bool isCompleted() override {
    const Unseen unseen;
    if (!inner_->isCompleted()) {
      note_poll();
      return false;
    }
    if (const std::exception_ptr error = inner_->exception()) {
      fail(flights_, error);
    } else if ((flights_[0]->call().backend == "gloo" || flights_[0]->call().backend == "rankwise") && is_on_host()) {
      land(flights_, source());
    } else {
      land_unseen(flights_);  // Another backend may put the results in place only in wait().
    }
    return true;
  }

  void synchronize() override {
    const Unseen unseen;
    inner_->synchronize();
    if (!is_on_host()) {  // On the host it waits for nothing.
      land_unseen(flights_);
    }
    unregister();
  }

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 9
  void blockCurrentStream() override {
    inner_->blockCurrentStream();
    land_unseen(flights_);
  }
#endif

  c10::intrusive_ptr<Future> getFuture() override {
    c10::intrusive_ptr<Future> future = inner_->getFuture();
    if (!future) {
      return future;
    }
    // A look makes the host wait, and the message may depend on a call that the host is yet to make.
    if (!is_on_host() && is_point_to_point(flights_[0]->call().operation)) {
      std::ranges::for_each(flights_, &Flight::expose);
    }
    const bool looks = std::ranges::any_of(flights_, &Flight::wants_look);
    if (future->completed()) {
      future->addCallback([&](Future& done) { end_with(flights_, done); }, looks);
      return future;
    }
    // A future wakes its waiters before it runs its callbacks, so the program gets one that completes after the look.
    c10::intrusive_ptr<Future> later = future->createInstance(future->elementType());
    future->addCallback([flights = flights_, later](Future& done) {
      end_with(flights, done);
      const Unseen unseen;  // The program's callbacks run on a thread that also does the backend's work.
      done.hasError() ? later->setError(done.exception_ptr()) : later->markCompleted(done.value(), done.storages());
    });
    return later;
  }

  c10::intrusive_ptr<Future> getFutureResult() override {
    c10::intrusive_ptr<Future> future = inner_->getFutureResult();
    for (const auto& flight : flights_) {
      flight->expose();
      release(*flight);
    }
    return future;
  }

  std::vector<at::Tensor> result() override {
    const Unseen unseen;
    std::vector<at::Tensor> tensors = inner_->result();
    if (flights_[0]->call().backend == "gloo" && is_on_host()) {
      isCompleted();  // Gloo gives a result only then.
    }
    return tensors;
  }

  bool isSuccess() const override { return inner_->isSuccess(); }
  std::exception_ptr exception() const override { return inner_->exception(); }
  int sourceRank() const override { return inner_->sourceRank(); }
  void abort() override { inner_->abort(); }
  float getDuration() const override { return inner_->getDuration(); }
  std::uint64_t getSequencenumber() const override { return inner_->getSequencenumber(); }
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
  std::chrono::milliseconds getTimeout() const override { return inner_->getTimeout(); }
#endif

  [[nodiscard]] bool is_running() const { return !inner_->isCompleted(); }

  // A weak pointer to this must not keep the backend's Work, and with it the tensors, alive.
  void release_resources() override {
    inner_.reset();
    flights_.clear();
  }

 private:
  // A rank that asks again and again with nothing in between is waiting. One that asks once a step is not.
  void note_poll() {
    constexpr double kLongestPause = 0.02;
    constexpr int kPollsOfAWait = 200;
    const double now = base::unix_seconds();
    quick_polls_ = now - last_poll_.exchange(now) < kLongestPause ? quick_polls_ + 1 : 0;
    if (quick_polls_ == kPollsOfAWait) {
      std::ranges::for_each(flights_, &Flight::block);
    }
  }

  [[nodiscard]] bool is_on_host() const { return flights_[0]->device().is_cpu(); }

  [[nodiscard]] int source() const {
    const Call& call = flights_[0]->call();
    try {
      return call.operation == Operation::kRecv && call.root == kEveryone ? inner_->sourceRank() : kEveryone;
    } catch (const c10::Error&) {
      return kEveryone;
    }
  }

  // The backend's Work takes itself out of this registry, but it is this one that was put in.
  void unregister() {
    if (c10d::allow_inflight_collective_as_graph_input()) {
      c10d::unregister_work(c10::intrusive_ptr<c10d::Work>::unsafe_reclaim_from_nonowning(this));
    }
  }

  c10::intrusive_ptr<c10d::Work> inner_;
  Flights flights_;
  std::atomic<double> last_poll_ = 0;
  std::atomic<int> quick_polls_ = 0;
};

}  // namespace

c10::intrusive_ptr<c10d::Work> watched(c10::intrusive_ptr<c10d::Work> work, const Flights& flights) {
  auto outer = c10::make_intrusive<WatchedWork>(std::move(work), flights);
  for (const auto& flight : flights) {
    if (flight->cargo().is_lent) {
      guard(flight, [weak = c10::weak_intrusive_ptr<WatchedWork>(outer)] {
        const auto held = weak.lock();
        return held && held->is_running();
      });
    }
  }
  return outer;
}

void begin_batch(std::int64_t group) { batches[group].clear(); }

bool join_batch(std::int64_t group, const std::shared_ptr<Flight>& flight) {
  const auto batch = batches.find(group);
  if (batch != batches.end()) {
    batch->second.push_back(flight);
  }
  return batch != batches.end();
}

c10::intrusive_ptr<c10d::Work> end_batch(std::int64_t group, c10::intrusive_ptr<c10d::Work> work) {
  auto batch = batches.extract(group);
  if (batch.empty() || batch.mapped().empty()) {
    return work;
  }
  if (!work) {
    land_unseen(batch.mapped());
    return work;
  }
  return watched(std::move(work), batch.mapped());
}

}  // namespace rankwise::failure
