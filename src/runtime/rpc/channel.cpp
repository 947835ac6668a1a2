#include "runtime/rpc/channel.hpp"

#include <ATen/ops/from_blob.h>

#include "runtime/backend/staging.hpp"

namespace rankwise::runtime {
namespace {

/// The limit on frames in flight. Across hosts, each of them takes a thread.
constexpr int kWindow = 16;

constexpr int kTag = 0;

}  // namespace

bool Channel::Outbox::can_post() const { return !backlog.empty() && in_flight < kWindow; }

Channel::~Channel() {
  abort();
  if (backlog_thread_.joinable()) {
    backlog_thread_.join();
  }
}

void Channel::send(const Message& message) {
  std::vector<Frame> frames = encode(message);
  std::unique_lock lock(outbox_->mutex);
  if (outbox_->ended || outbox_->aborted) {
    return;
  }
  outbox_->ended = message.kind == MessageKind::kLast;
  std::ranges::move(frames, std::back_inserter(outbox_->backlog));
  if (!outbox_->posting) {
    post_backlog(lock);
  }
}

void Channel::post_backlog(std::unique_lock<std::mutex>& lock) {
  Outbox& outbox = *outbox_;
  outbox.posting = true;
  while (outbox.can_post()) {
    Frame frame = std::move(outbox.backlog.front());
    outbox.backlog.pop_front();
    ++outbox.in_flight;
    lock.unlock();
    post(std::move(frame));
    lock.lock();
  }
  outbox.posting = false;
  if (!outbox.backlog.empty() && !backlog_thread_.joinable()) {
    backlog_thread_ = std::thread([this] { drain_backlog(); });
  }
}

// Nobody waits for a send. The group drops the tensor when the send has ended, which frees the frame and its slot.
void Channel::post(Frame frame) {
  const auto ended = [outbox = outbox_, owner = std::move(frame.owner)](void* /*data*/) {
    const std::scoped_lock lock(outbox->mutex);
    --outbox->in_flight;
    if (!outbox->backlog.empty() || outbox->ended) {
      outbox->changed.notify_all();
    }
  };
  const PlainDispatchGuard plain_dispatch;
  std::vector tensors{at::from_blob(const_cast<std::byte*>(frame.bytes.data()), {std::ssize(frame.bytes)}, ended,
                                    at::TensorOptions(c10::kCPU).dtype(at::kByte))};
  try {
    group_->send(tensors, peer_, kTag);
  } catch (const c10::Error&) {
    abort();
  }
}

void Channel::drain_backlog() {
  Outbox& outbox = *outbox_;
  std::unique_lock lock(outbox.mutex);
  while (!outbox.aborted) {
    if (outbox.can_post() && !outbox.posting) {
      post_backlog(lock);
    } else {
      outbox.changed.wait(lock);
    }
  }
}

Message Channel::receive() {
  return decode([&](std::span<std::byte> bytes) {
    std::vector tensors{as_tensor(bytes, c10::kCPU)};
    group_->recv(tensors, peer_, kTag)->wait();
  });
}

void Channel::abort() {
  std::deque<Frame> dropped;
  const std::scoped_lock lock(outbox_->mutex);
  outbox_->aborted = true;
  dropped.swap(outbox_->backlog);
  outbox_->changed.notify_all();
}

void Channel::flush(Clock::time_point deadline) {
  Outbox& outbox = *outbox_;
  std::unique_lock lock(outbox.mutex);
  outbox.changed.wait_until(lock, deadline,
                            [&] { return outbox.aborted || (outbox.backlog.empty() && outbox.in_flight == 0); });
}

}  // namespace rankwise::runtime
