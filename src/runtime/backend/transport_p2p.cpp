#include "runtime/backend/wire_mail.hpp"

#include <fmt/format.h>

#include <climits>

namespace rankwise::comm {
namespace {

using shm::Clock;

constexpr int kSlots = 4096;
constexpr int kFirstUserTag = Wire::kFirstFreeTag + (2 * kSlots);

int reply_tag(int slot) { return Wire::kFirstFreeTag + (2 * slot); }
int payload_tag(int slot) { return reply_tag(slot) + 1; }

struct Envelope {
  Call call{};
  std::int64_t slot = 0;
};

Bytes bytes_of(Envelope& envelope) { return std::as_writable_bytes(std::span(&envelope, 1)); }

}  // namespace

class WireMail::Delivery final : public Errand, public std::enable_shared_from_this<Delivery> {
 public:
  /// Posts the first leg, so that messages are matched in the order of the calls.
  Delivery(WireMail& mail, const shm::Letter& letter)
      : wire_(mail.wire_),
        threads_(mail.threads_),
        letter_(letter),
        own_{letter.call, sends() ? mail.take_slot() : -1},
        flight_(std::make_unique<Wire::Flight>(wire_, letter.call.operation)) {
    const auto call = sends() ? &Wire::send : &Wire::receive;
    if (wire_.has_tags()) {
      first_ = (wire_.*call)(bytes_of(sends() ? own_ : other_), letter.peer, kFirstUserTag + letter.tag);
    } else {
      batch_ = mail.join_batch();
      first_ = (wire_.*call)(letter.bytes, letter.peer, letter.tag);
    }
  }

  [[nodiscard]] int slot() const { return static_cast<int>(own_.slot); }

  void run(const shm::Completion& completion) {
    std::exception_ptr error;
    try {
      wire_.has_tags() ? negotiate() : follow();
    } catch (...) {
      error = std::current_exception();
    }
    first_ = {};
    completion(letter_.peer, error);
    const std::scoped_lock lock(mutex_);
    flight_.reset();
    ended_.notify_all();
  }

  void finish(std::optional<Timeout> timeout) override {
    const Timeout patience = timeout.value_or(letter_.timeout);
    std::unique_lock lock(mutex_);
    if (!ended_.wait_until(lock, shm::deadline_after(patience), [&] { return !flight_; })) {
      flight_->abort(patience);
      ended_.wait(lock, [&] { return !flight_; });
    }
  }

  void hurry() override {
    threads_->post([self = shared_from_this()] { self->finish(std::nullopt); });
  }

 private:
  [[nodiscard]] bool sends() const { return letter_.call.operation == Operation::kSend; }

  // The timeout is kept by whoever waits in `finish`.
  void await(const Wire::Leg& leg) { flight_->await(leg, letter_.timeout, shm::deadline_after(Timeout::max())); }

  void await_first() {
    await(first_);
    if (letter_.peer == shm::kAnySource) {
      letter_.peer = first_.work->sourceRank();
    }
  }

  void negotiate() {
    await_first();
    const int rank = wire_.members().rank;
    const int peer = letter_.peer;
    const int agreed = static_cast<int>(sends() ? own_.slot : other_.slot);
    if (sends()) {
      await(wire_.receive(bytes_of(other_), peer, reply_tag(agreed)));
    }
    const bool fitting = fits(own_.call, other_.call);
    std::vector<Wire::Leg> legs;
    for (size_t offset = 0; fitting && offset < letter_.bytes.size(); offset += Wire::kLongestLeg) {
      const Bytes piece = shm::part(letter_.bytes, offset, Wire::kLongestLeg);
      legs.push_back((wire_.*(sends() ? &Wire::send : &Wire::receive))(piece, peer, payload_tag(agreed)));
    }
    // The reply comes last. Once the sender has it, it may finish and use the slot's tags for its next message.
    if (!sends()) {
      await(wire_.send(bytes_of(own_), peer, reply_tag(agreed)));
    }
    if (!fitting) {
      throw sends() ? misfit(own_.call, rank, other_.call, peer, letter_.tag, wire_.members())
                    : misfit(other_.call, peer, own_.call, rank, letter_.tag, wire_.members());
    }
    std::ranges::for_each(legs, [&](const Wire::Leg& leg) { await(leg); });
  }

  void follow() {
    if (batch_ && !first_.refusal) {
      first_.work = batch_->get();
    }
    // On an accelerator, an early wait would stall this thread's stream, which is the default one.
    const Clock::time_point deadline = shm::deadline_after(letter_.timeout);
    while (first_.work && !wire_.device().is_cpu() && !first_.work->isCompleted() && Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    await_first();
  }

  Wire& wire_;
  std::shared_ptr<Threads> threads_;
  shm::Letter letter_;
  Envelope own_;
  Envelope other_;
  Wire::Leg first_;
  std::optional<Batch> batch_;
  std::mutex mutex_;
  std::condition_variable ended_;
  std::unique_ptr<Wire::Flight> flight_;  ///< Null once the transfer has ended, after which the wire may be gone.
};

std::shared_ptr<Errand> WireMail::post(const shm::Letter& letter, shm::Completion completion) {
  const auto where = [&] { return wire_.members().where(tensor::name_of(letter.call.operation)); };
  TORCH_CHECK(!wire_.has_tags() || letter.peer != wire_.members().rank, where(),
              ": a rank can send to itself only in shared memory");
  TORCH_CHECK(letter.tag <= INT_MAX - kFirstUserTag, where(), ": the tag is ", letter.tag,
              ", and across hosts at most ", INT_MAX - kFirstUserTag, " is possible");
  wire_.require_in_step(letter.call.operation);
  auto delivery = std::make_shared<Delivery>(*this, letter);
  threads_->post([this, delivery, completion = std::move(completion)] {
    delivery->run(completion);
    end(*delivery);
  });
  return delivery;
}

int WireMail::take_slot() {
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK(std::ssize(slots_) < kSlots, wire_.members().where("send"), ": ", kSlots,
              " sends are under way, which is the limit across hosts; wait for some");
  int slot = 0;
  while (slots_.contains(slot)) {
    ++slot;
  }
  slots_.insert(slot);
  return slot;
}

void WireMail::end(const Delivery& delivery) {
  const std::scoped_lock lock(mutex_);
  slots_.erase(delivery.slot());
  send_ended_.notify_all();
}

void WireMail::drain(Timeout timeout) {
  std::unique_lock lock(mutex_);
  send_ended_.wait_for(lock, timeout, [&] { return slots_.empty(); });
  // A batch that was never ended would keep its threads for ever.
  batch_end_.reset();
}

void WireMail::begin_batch() {
  const std::scoped_lock lock(mutex_);
  batching_ = true;
}

// The backend's batch begins only with a transfer, because it would put off the steps of a collective.
std::optional<WireMail::Batch> WireMail::join_batch() {
  const std::scoped_lock lock(mutex_);
  if (batching_ && !batch_end_) {
    wire_.backend().startCoalescing();
    batch_ = batch_end_.emplace().get_future().share();
  }
  return batching_ ? std::optional(batch_) : std::nullopt;
}

void WireMail::end_batch() {
  const std::scoped_lock lock(mutex_);
  batching_ = false;
  if (auto promise = std::exchange(batch_end_, std::nullopt)) {
    promise->set_value(wire_.backend().endCoalescing());
  }
}

}  // namespace rankwise::comm
