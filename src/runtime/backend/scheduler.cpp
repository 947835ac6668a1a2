#include "runtime/backend/scheduler.hpp"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "runtime/backend/loan.hpp"
#include "runtime/backend/perform.hpp"
#include "runtime/backend/staging.hpp"

namespace rankwise::comm {
namespace {

/// A send that nobody has waited for gets no longer than this when its rank leaves.
constexpr std::chrono::seconds kSendGrace{2};

const char* profiled_as(Operation operation, c10d::OpType type) {
  // In the order of Operation, with the names that the profiler has for Gloo's calls.
  constexpr std::array kNames{
      "rankwise:barrier",           "rankwise:broadcast",  "rankwise:reduce",         "rankwise:all_reduce",
      "rankwise:sparse_all_reduce", "rankwise:all_gather", "rankwise:reduce_scatter", "rankwise:gather",
      "rankwise:scatter",           "rankwise:all_to_all", "rankwise:send",           "rankwise:recv"};
  return type == c10d::OpType::RECVANYSOURCE ? "rankwise:recvAnySource" : kNames.at(static_cast<size_t>(operation));
}

bool is_profiled() { return at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE).has_value(); }

template <typename Body>
std::exception_ptr failure_of(const Body& body) {
  try {
    body();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

std::exception_ptr perform_all(std::span<const Plan> plans, Engine& engine, Timeout timeout) {
  return failure_of([&] { std::ranges::for_each(plans, [&](const Plan& plan) { perform(plan, engine, timeout); }); });
}

std::optional<c10::Stream> stream_on(c10::Device device) {
  return device.is_cpu() ? std::nullopt : std::optional(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

/// The caller's stream, if the call involves an accelerator.
std::optional<c10::Stream> stream_for(const Plan& plan, c10::Device device) {
  for (const Side* side : {&plan.in, &plan.out}) {
    if (device.is_cpu() && !side->tensors.empty()) {
      device = side->tensors.front().device();
    }
  }
  return stream_on(device);
}

}  // namespace

class Scheduler::LaneErrand final : public Errand {
 public:
  LaneErrand(std::weak_ptr<Scheduler> scheduler, shm::Lane::Ticket ticket, Operation operation)
      : scheduler_(std::move(scheduler)), ticket_(ticket), operation_(operation) {}

  void finish(std::optional<Timeout> timeout) override {
    const auto scheduler = scheduler_.lock();
    if (!scheduler) {
      return;
    }
    loan::give_back(*scheduler->callbacks_);
    if (!timeout) {
      scheduler->lane_.finish(ticket_);
    } else if (!scheduler->lane_.await(ticket_, *timeout)) {
      // Only this wait has failed. The call goes on, and may be waited for again.
      const Members& members = scheduler->engine().members();
      const std::optional<int> peer = scheduler->engine().awaited();
      const auto error = timed_out(members, operation_, *timeout, peer ? members.name(*peer) : "the other ranks");
      std::rethrow_exception(as_backend_error(std::make_exception_ptr(error)));
    }
  }

  void hurry() override {
    if (const auto scheduler = scheduler_.lock()) {
      scheduler->lane_.hurry(ticket_);
    }
  }

 private:
  std::weak_ptr<Scheduler> scheduler_;
  shm::Lane::Ticket ticket_;
  Operation operation_;
};

Scheduler::Scheduler(std::shared_ptr<Engine> engine, Timeout timeout) : engine_(std::move(engine)), timeout_(timeout) {}

c10::intrusive_ptr<Work> Scheduler::new_work(Operation operation, Work::Facts&& facts) {
  const Members& members = engine_->members();
  TORCH_CHECK(!is_inherited(), members.where(tensor::name_of(operation)),
              ": a forked child cannot use its parent's group");
  if (closed_.load()) {
    std::rethrow_exception(as_backend_error(std::make_exception_ptr(group_closed(members, operation))));
  }
  facts.rank = members.rank;
  facts.number = ++calls_;
  facts.profiled_as = facts.profiled_inputs ? profiled_as(operation, facts.type) : nullptr;
  auto work = c10::make_intrusive<Work>(std::move(facts), callbacks_);
  if (batching_.load()) {
    const std::scoped_lock lock(batch_mutex_);
    batch_.emplace_back(work);
  }
  return work;
}

WorkPtr Scheduler::collective(std::span<Plan> plans, c10d::OpType type, Timeout timeout, bool async) {
  timeout = timeout > Timeout::zero() ? timeout : timeout_.load();
  Work::Facts facts{.type = type, .timeout = timeout};
  if (is_profiled()) {
    facts.profiled_inputs.emplace();
  }
  for (const Plan& plan : plans) {
    const at::TensorList results = plan.results();
    facts.outputs.insert(facts.outputs.end(), results.begin(), results.end());
    if (facts.profiled_inputs) {
      const at::TensorList given = plan.is_in_place() ? results : plan.in.tensors;
      facts.profiled_inputs->insert(facts.profiled_inputs->end(), given.begin(), given.end());
    }
  }
  const Operation operation = plans.front().call.operation;
  const std::optional<c10::Stream> stream = stream_for(plans.front(), engine_->device());
  c10::intrusive_ptr<Work> work = new_work(operation, std::move(facts));

  const auto job = [&] {
    const c10::OptionalStreamGuard guard(stream);
    work->complete(perform_all(plans, *engine_, timeout));
  };
  const bool done = loan::borrow(*callbacks_, std::cref(job));
  // On an accelerator the call must be in the stream before whatever the caller puts there next.
  if (!done && async && !stream) {
    Plans kept(std::move_iterator(plans.begin()), std::move_iterator(plans.end()));
    const shm::Lane::Ticket ticket = lane_.post(
        [this, kept = std::move(kept), work] { work->complete_in_turn(perform_all(kept, *engine_, work->timeout())); });
    work->set_errand(std::make_shared<LaneErrand>(weak_from_this(), ticket, operation));
  } else if (!done) {
    lane_.run(std::cref(job));
  }
  if (!async) {
    work->wait(kNoTimeout);
  }
  return work;
}

WorkPtr Scheduler::transfer(shm::Letter letter, const at::Tensor& tensor, c10d::OpType type) {
  const bool sends = type == c10d::OpType::SEND;
  letter.timeout = timeout_.load();
  Work::Facts facts{.type = type, .outputs = {tensor}, .timeout = letter.timeout};
  if (is_profiled()) {
    facts.profiled_inputs = facts.outputs;
  }
  Staged staged(tensor, sends ? Staged::Use::kRead : Staged::Use::kWrite, engine_->device(), tensor.scalar_type());
  letter.bytes = staged.bytes();
  c10::intrusive_ptr<Work> work = new_work(letter.call.operation, std::move(facts));
  // Any thread may copy a message from the host, and must do so behind what the caller's stream still has to do.
  const std::optional<c10::Stream> stream = engine_->device().is_cpu() ? stream_on(tensor.device()) : std::nullopt;
  shm::Completion completion = [work, staged = std::move(staged), sends, stream](int peer, std::exception_ptr error) {
    const c10::OptionalStreamGuard guard(stream);
    if (!error && !sends) {
      error = failure_of([&] { staged.write_back(); });
    }
    work->complete(std::move(error), sends ? -1 : peer);
  };
  try {
    work->set_errand(engine_->post(letter, std::move(completion)));
  } catch (const shm::PeerError&) {
    work->complete(std::current_exception());
  }
  return work;
}

void Scheduler::begin_batch() {
  TORCH_CHECK(!batching_.exchange(true), engine_->members().where("coalescing"), ": batches cannot be nested");
  engine_->begin_batch();
}

WorkPtr Scheduler::end_batch() {
  TORCH_CHECK(batching_.exchange(false), engine_->members().where("coalescing"), ": no batch was begun");
  engine_->end_batch();
  std::unique_lock lock(batch_mutex_);
  std::vector<WorkPtr> parts = std::exchange(batch_, {});
  lock.unlock();

  Work::Facts facts{.rank = engine_->members().rank, .type = c10d::OpType::COALESCED, .timeout = timeout_.load()};
  for (const WorkPtr& part : parts) {
    std::ranges::copy(part->result(), std::back_inserter(facts.outputs));
  }
  auto work = c10::make_intrusive<Work>(std::move(facts), callbacks_);
  work->set_errand(deferred(callbacks_, [weak = c10::weak_intrusive_ptr<Work>(work),
                                         parts = std::move(parts)](std::optional<Timeout> timeout) {
    std::exception_ptr first;
    for (const WorkPtr& part : parts) {
      const std::exception_ptr error = failure_of([&] { part->wait(timeout.value_or(kNoTimeout)); });
      first = first ? first : error;
    }
    if (const auto whole = weak.lock()) {
      whole->complete(first);
    }
  }));
  return work;
}

void Scheduler::close(Timeout grace) {
  if (is_inherited()) {
    return;
  }
  loan::give_back(*callbacks_);
  // Callbacks may post further calls, so the group stays open for as long as it drains.
  if (!closed_.load()) {
    lane_.await(lane_.last_ticket(), grace);
  }
  closed_.store(true);
  engine_->close(std::min<Timeout>(grace, kSendGrace));
  lane_.stop();
  callbacks_->stop();
}

}  // namespace rankwise::comm
