#include "runtime/backend/transport_p2p.hpp"

namespace rankwise::runtime {
namespace {

constexpr int kSlots = 4096;
constexpr int kFirstUserTag = BackendTransport::kFirstFreeTag + (2 * kSlots);

int reply_tag(int slot) { return BackendTransport::kFirstFreeTag + (2 * slot); }
int payload_tag(int slot) { return reply_tag(slot) + 1; }

struct Envelope {
  CallSpec call{};
  std::int64_t slot = 0;
};

Bytes bytes_of(Envelope& envelope) { return std::as_writable_bytes(std::span(&envelope, 1)); }

}  // namespace

class TransportP2p::PendingTransfer final : public PendingOp, public std::enable_shared_from_this<PendingTransfer> {
 public:
  /// Posts the first message, so that transfers are matched in the order of the calls.
  PendingTransfer(TransportP2p& p2p, const TransferRequest& request)
      : transport_(p2p.transport_),
        pool_(p2p.pool_),
        request_(request),
        own_{request.call, sends() ? p2p.take_slot() : -1},
        waiter_(std::make_unique<BackendTransport::Waiter>(transport_, request.call.operation)) {
    if (transport_.has_tags()) {
      first_ = transport_.post(request.call.operation, bytes_of(sends() ? own_ : other_), request.peer,
                               kFirstUserTag + request.tag);
    } else {
      batch_ = p2p.join_batch();
      first_ = transport_.post(request.call.operation, request.bytes, request.peer, request.tag);
    }
  }

  [[nodiscard]] int slot() const { return static_cast<int>(own_.slot); }

  void run(const Completion& completion) {
    const std::exception_ptr error = failure_of([&] { transport_.has_tags() ? run_with_handshake() : pass_through(); });
    first_ = {};
    completion(request_.peer, error);
    const std::scoped_lock lock(mutex_);
    waiter_.reset();
    ended_.notify_all();
  }

  void finish(std::optional<Timeout> timeout) override {
    const Timeout limit = timeout.value_or(request_.timeout);
    std::unique_lock lock(mutex_);
    if (!ended_.wait_until(lock, deadline_after(limit), [&] { return !waiter_; })) {
      waiter_->abort(limit);
      ended_.wait(lock, [&] { return !waiter_; });
    }
  }

  void expedite() override {
    pool_->post([self = shared_from_this()] { self->finish(std::nullopt); });
  }

 private:
  [[nodiscard]] bool sends() const { return request_.call.operation == Operation::kSend; }

  // No deadline here: the thread that waits in `finish` enforces the timeout.
  void await(const BackendTransport::PostedWork& posted) {
    waiter_->await(posted, request_.timeout, deadline_after(Timeout::max()));
  }

  void await_first() {
    await(first_);
    if (request_.peer == kAnySource) {
      request_.peer = first_.work->sourceRank();
    }
  }

  void run_with_handshake() {
    await_first();
    const int rank = transport_.members().rank;
    const int peer = request_.peer;
    const int agreed = static_cast<int>(sends() ? own_.slot : other_.slot);
    if (sends()) {
      await(transport_.post(Operation::kReceive, bytes_of(other_), peer, reply_tag(agreed)));
    }
    const bool matches = fits(own_.call, other_.call);
    std::vector<BackendTransport::PostedWork> all_posted;
    if (matches) {
      transport_.post_in_pieces(request_.call.operation, request_.bytes, peer, payload_tag(agreed), all_posted);
    }
    // The reply is sent last, because the sender may then finish and reuse the slot's tags for its next message.
    if (!sends()) {
      await(transport_.post(Operation::kSend, bytes_of(own_), peer, reply_tag(agreed)));
    }
    if (!matches) {
      throw sends() ? transfer_mismatch(own_.call, rank, other_.call, peer, request_.tag, transport_.members())
                    : transfer_mismatch(other_.call, peer, own_.call, rank, request_.tag, transport_.members());
    }
    std::ranges::for_each(all_posted, [&](const BackendTransport::PostedWork& posted) { await(posted); });
  }

  void pass_through() {
    if (batch_ && !first_.post_error) {
      first_.work = batch_->get();
    }
    // On an accelerator, an early wait would stall this thread's stream, which is the default one.
    const Clock::time_point deadline = deadline_after(request_.timeout);
    while (first_.work && !transport_.device().is_cpu() && !first_.work->isCompleted() && Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    await_first();
  }

  BackendTransport& transport_;
  std::shared_ptr<ThreadPool> pool_;
  TransferRequest request_;
  Envelope own_;
  Envelope other_;
  BackendTransport::PostedWork first_;
  std::optional<Batch> batch_;
  std::mutex mutex_;
  std::condition_variable ended_;
  /// Null once the transfer has ended, when the transport may be gone.
  std::unique_ptr<BackendTransport::Waiter> waiter_;
};

std::shared_ptr<PendingOp> TransportP2p::post(const TransferRequest& request, Completion completion) {
  const auto where = [&] { return transport_.members().where(name_of(request.call.operation)); };
  TORCH_CHECK(!transport_.has_tags() || request.peer != transport_.members().rank, where(),
              ": a rank can send to itself only in shared memory");
  TORCH_CHECK(request.tag <= INT_MAX - kFirstUserTag, where(), ": the tag is ", request.tag,
              ", and across hosts at most ", INT_MAX - kFirstUserTag, " is possible");
  transport_.require_in_step(request.call.operation);
  auto transfer = std::make_shared<PendingTransfer>(*this, request);
  pool_->post([this, transfer, completion = std::move(completion)] {
    transfer->run(completion);
    end(*transfer);
  });
  return transfer;
}

int TransportP2p::take_slot() {
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK(std::ssize(slots_) < kSlots, transport_.members().where("send"), ": ", kSlots,
              " sends are under way, which is the limit across hosts; wait for some");
  int slot = 0;
  while (slots_.contains(slot)) {
    ++slot;
  }
  slots_.insert(slot);
  return slot;
}

void TransportP2p::end(const PendingTransfer& transfer) {
  const std::scoped_lock lock(mutex_);
  slots_.erase(transfer.slot());
  send_ended_.notify_all();
}

void TransportP2p::drain(Timeout timeout) {
  std::unique_lock lock(mutex_);
  send_ended_.wait_for(lock, timeout, [&] { return slots_.empty(); });
  // A batch that was never ended would block its threads for ever.
  batch_end_.reset();
}

void TransportP2p::begin_batch() {
  const std::scoped_lock lock(mutex_);
  batching_ = true;
}

// The backend's batch begins only with a transfer, because it would also defer the exchanges of a collective.
std::optional<TransportP2p::Batch> TransportP2p::join_batch() {
  const std::scoped_lock lock(mutex_);
  if (batching_ && !batch_end_) {
    transport_.backend().startCoalescing();
    batch_ = batch_end_.emplace().get_future().share();
  }
  return batching_ ? std::optional(batch_) : std::nullopt;
}

void TransportP2p::end_batch() {
  const std::scoped_lock lock(mutex_);
  batching_ = false;
  if (auto promise = std::exchange(batch_end_, std::nullopt)) {
    promise->set_value(transport_.backend().endCoalescing());
  }
}

}  // namespace rankwise::runtime
