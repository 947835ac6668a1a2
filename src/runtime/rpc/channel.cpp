#include "runtime/rpc/channel.hpp"

#include <ATen/ops/from_blob.h>

#include "runtime/backend/staging.hpp"

namespace rankwise::rpc {
namespace {

/// Across hosts, each send under way takes a thread.
constexpr int kWindow = 16;

constexpr int kTag = 0;

}  // namespace

bool Channel::Outbox::can_post() const { return !backlog.empty() && in_flight < kWindow; }

Channel::Channel(Group group, int peer) : group_(std::move(group)), peer_(peer) {}

Channel::~Channel() {
  cut();
  if (pump_.joinable()) {
    pump_.join();
  }
}

void Channel::send(const Message& message) {
  std::vector<Piece> pieces = encode(message);
  std::unique_lock lock(outbox_->mutex);
  if (outbox_->ended || outbox_->cut) {
    return;
  }
  outbox_->ended = message.kind == Kind::kLast;
  std::ranges::move(pieces, std::back_inserter(outbox_->backlog));
  if (!outbox_->posting) {
    post_backlog(lock);
  }
}

void Channel::post_backlog(std::unique_lock<std::mutex>& lock) {
  Outbox& outbox = *outbox_;
  outbox.posting = true;
  while (outbox.can_post()) {
    Piece piece = std::move(outbox.backlog.front());
    outbox.backlog.pop_front();
    ++outbox.in_flight;
    lock.unlock();
    post(std::move(piece));
    lock.lock();
  }
  outbox.posting = false;
  if (!outbox.backlog.empty() && !pump_.joinable()) {
    pump_ = std::thread([this] { pump(); });
  }
}

// Nobody waits for a send. The group drops the tensor when the send has ended, and that frees the piece and its place.
void Channel::post(Piece piece) {
  const auto ended = [outbox = outbox_, owner = std::move(piece.owner)](void* /*data*/) {
    const std::scoped_lock lock(outbox->mutex);
    --outbox->in_flight;
    if (!outbox->backlog.empty() || outbox->ended) {
      outbox->changed.notify_all();
    }
  };
  const comm::Unobserved unobserved;
  std::vector tensors{at::from_blob(const_cast<std::byte*>(piece.bytes.data()), {std::ssize(piece.bytes)}, ended,
                                    at::TensorOptions(c10::kCPU).dtype(at::kByte))};
  try {
    group_->send(tensors, peer_, kTag);
  } catch (const c10::Error&) {
    cut();
  }
}

void Channel::pump() {
  Outbox& outbox = *outbox_;
  std::unique_lock lock(outbox.mutex);
  while (!outbox.cut) {
    if (outbox.can_post() && !outbox.posting) {
      post_backlog(lock);
    } else {
      outbox.changed.wait(lock);
    }
  }
}

Message Channel::receive() {
  return decode([&](std::span<std::byte> bytes) {
    std::vector tensors{comm::as_tensor(bytes, c10::kCPU)};
    group_->recv(tensors, peer_, kTag)->wait();
  });
}

void Channel::cut() {
  std::deque<Piece> dropped;
  const std::scoped_lock lock(outbox_->mutex);
  outbox_->cut = true;
  dropped.swap(outbox_->backlog);
  outbox_->changed.notify_all();
}

void Channel::flush(Clock::time_point deadline) {
  Outbox& outbox = *outbox_;
  std::unique_lock lock(outbox.mutex);
  outbox.changed.wait_until(lock, deadline,
                            [&] { return outbox.cut || (outbox.backlog.empty() && outbox.in_flight == 0); });
}

}  // namespace rankwise::rpc
