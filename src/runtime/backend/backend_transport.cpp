#include "runtime/backend/wire.hpp"

#include <fmt/format.h>

#include "runtime/backend/excuses.hpp"
#include "runtime/backend/staging.hpp"

namespace rankwise::comm {
namespace {

using shm::Clock;

std::string first_line(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& cause) {
    const std::string_view text = cause.what();
    return std::string(text.substr(0, text.find('\n')));
  }
}

template <typename Post>
Wire::Leg leg_of(int peer, const Post& post) {
  const Unobserved unobserved;
  try {
    return {.peer = peer, .work = post()};
  } catch (const std::exception&) {
    return {.peer = peer, .refusal = std::current_exception()};
  }
}

}  // namespace

Wire::Flight::Flight(Wire& wire, Operation operation) : wire_(wire), operation_(operation) {
  const std::scoped_lock lock(wire_.mutex_);
  aborted_ = wire_.closed_;
  wire_.flights_.insert(this);
}

Wire::Flight::~Flight() {
  const std::scoped_lock lock(wire_.mutex_);
  wire_.flights_.erase(this);
}

void Wire::Flight::abort(std::optional<Timeout> timeout) {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(aborted_, true)) {
    overdue_ = timeout;
    if (current_.work && wire_.has_tags()) {
      current_.work->abort();
    }
  }
}

void Wire::Flight::throw_if_aborted() {
  std::unique_lock lock(mutex_);
  if (aborted_) {
    const int peer = current_.peer;
    lock.unlock();
    throw overdue_ ? wire_.late(operation_, *overdue_, peer) : group_closed(wire_.members(), operation_);
  }
}

void Wire::Flight::await(const Leg& leg, Timeout timeout, Clock::time_point deadline) {
  const auto watch = [&](const c10::intrusive_ptr<c10d::Work>& work) {
    const std::scoped_lock lock(mutex_);
    current_ = {leg.peer, work};
  };
  watch(leg.work);
  wire_.awaited_.store(leg.peer);
  std::exception_ptr failure = leg.refusal;
  bool done = false;
  try {
    throw_if_aborted();
    if (leg.work && wire_.has_tags()) {
      done = leg.work->wait(std::max(std::chrono::ceil<Timeout>(deadline - Clock::now()), Timeout(1)));
    } else if (leg.work) {
      done = leg.work->wait();
    }
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  // The backend may touch the buffer for as long as its Work lives.
  watch(nullptr);
  if (done) {
    return;
  }
  throw_if_aborted();
  if (failure && !wire_.has_tags()) {
    // Only that backend knows what went wrong, and with which peer.
    std::rethrow_exception(failure);
  }
  if (Clock::now() >= deadline) {
    throw wire_.late(operation_, timeout, leg.peer);
  }
  throw wire_.lost(operation_, leg.peer, failure ? first_line(failure) : "aborted");
}

Wire::Wire(Setup setup)
    : setup_(std::move(setup)),
      has_tags_(setup_.device.is_cpu() &&
                (backend().getBackendName() == "gloo" || backend().getBackendName() == kMpiBackendName)) {}

Wire::Leg Wire::send(Bytes bytes, int peer, int tag) {
  return leg_of(peer, [&] {
    std::vector tensors{as_tensor(bytes, device())};
    return backend().send(tensors, peer, tag);
  });
}

Wire::Leg Wire::receive(Bytes bytes, int peer, int tag) {
  return leg_of(peer, [&] {
    std::vector tensors{as_tensor(bytes, device())};
    return peer == shm::kAnySource ? backend().recvAnysource(tensors, tag) : backend().recv(tensors, peer, tag);
  });
}

void Wire::exchange(const Request& request, std::span<const Bytes> to, std::span<const Bytes> from, c10::Device place) {
  if (!has_tags_) {
    return exchange_packed(request, to, from, place);
  }
  const int own = members().rank;
  std::vector<Leg> legs;
  const auto post = [&](std::span<const Bytes> pieces, Leg (Wire::*call)(Bytes, int, int)) {
    for (int peer = 0; peer < members().size(); ++peer) {
      const Bytes piece = peer == own ? Bytes() : pieces[peer];
      for (size_t offset = 0; offset < piece.size(); offset += kLongestLeg) {
        legs.push_back((this->*call)(piece.subspan(offset, std::min(kLongestLeg, piece.size() - offset)), peer, 0));
      }
    }
  };
  post(from, &Wire::receive);
  post(to, &Wire::send);
  if (!from[own].empty() && from[own].data() != to[own].data()) {
    std::memcpy(from[own].data(), to[own].data(), from[own].size());
  }
  // A peer that is known to be gone must not wait behind one that is slow.
  std::ranges::stable_partition(legs, [](const Leg& leg) { return leg.refusal != nullptr; });
  Flight flight(*this, request.call.operation);
  const Clock::time_point deadline = shm::deadline_after(request.timeout);
  for (const Leg& leg : legs) {
    flight.await(leg, request.timeout, deadline);
  }
}

void Wire::exchange_packed(const Request& request, std::span<const Bytes> to, std::span<const Bytes> from,
                           c10::Device place) {
  const Unobserved unobserved;
  const auto room_for = [&](std::span<const Bytes> pieces, std::vector<std::int64_t>& sizes) {
    std::ranges::transform(pieces, std::back_inserter(sizes), [](Bytes piece) { return std::ssize(piece); });
    return at::empty({std::reduce(sizes.begin(), sizes.end())}, at::TensorOptions(device()).dtype(at::kByte));
  };
  std::vector<std::int64_t> sent;
  std::vector<std::int64_t> received;
  at::Tensor outgoing = room_for(to, sent);
  at::Tensor incoming = room_for(from, received);
  for (size_t peer = 0; const at::Tensor& piece : outgoing.split_with_sizes(sent)) {
    piece.copy_(as_tensor(to[peer++], place));
  }
  const Leg leg = leg_of(shm::kAnySource, [&] {
    return backend().alltoall_base(incoming, outgoing, received, sent, {.timeout = request.timeout});
  });
  Flight(*this, request.call.operation).await(leg, request.timeout, Clock::time_point::max());
  for (size_t peer = 0; const at::Tensor& piece : incoming.split_with_sizes(received)) {
    as_tensor(from[peer++], place).copy_(piece);
  }
}

std::optional<int> Wire::awaited() const {
  const int peer = awaited_.load();
  return peer == shm::kAnySource ? std::nullopt : std::optional(peer);
}

void Wire::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  for (Flight* flight : flights_) {
    flight->abort(std::nullopt);
  }
  if (!has_tags_) {
    flights_.empty() ? backend().shutdown() : backend().abort();
  }
}

void Wire::require_in_step(Operation operation) {
  const std::scoped_lock lock(mutex_);
  if (!timeout_.empty()) {
    throw unusable(members(), operation, timeout_);
  }
}

shm::PeerError Wire::late(Operation operation, Timeout timeout, int peer) {
  std::string awaited = "any rank";
  if (peer != shm::kAnySource) {
    const int last = last_excuse(setup_.store, {members().rank, peer, true}).peer;
    const bool further = last != peer && last != members().rank;
    awaited = members().name(peer) + (further ? ", held up in turn by " + members().name(last) : "");
  }
  shm::PeerError error = timed_out(members(), operation, timeout, awaited);
  const std::scoped_lock lock(mutex_);
  timeout_ = timeout_.empty() ? error.what() : timeout_;
  return error;
}

shm::PeerError Wire::lost(Operation operation, int peer, std::string_view detail) {
  const std::string quoted = fmt::format("{} said: {}", backend().getBackendName(), detail);
  if (peer == shm::kAnySource) {
    return lost_peer(members(), operation, quoted);
  }
  const Excuse last = last_excuse(setup_.store, {members().rank, peer, false});
  const std::string how =
      last.late ? fmt::format("did not answer in time, and {} gave up on it", members().name(last.rank)) : "is gone";
  return lost_peer(members(), operation, fmt::format("{} {} ({})", members().name(last.peer), how, quoted));
}

}  // namespace rankwise::comm
