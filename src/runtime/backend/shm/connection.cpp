#include "runtime/backend/shm/connection.hpp"

namespace rankwise::runtime {
namespace {

/// Messages move in chunks, so that the reader can begin while the writer copies the next.
constexpr size_t kChunkBytes = size_t{32} << 10U;

}  // namespace

Connection::Connection(const Liveness& liveness, int peer, TransferQueues& queues)
    : liveness_(liveness),
      peer_(peer),
      queues_(queues),
      out_(PipeEnd::writer(outward().messages, liveness.segment().pipe(liveness.members().rank, peer))),
      in_(PipeEnd::reader(inward().messages, liveness.segment().pipe(peer, liveness.members().rank))),
      acks_out_(PipeEnd::writer(outward().acks, outward().ack_bytes)),
      acks_in_(PipeEnd::reader(inward().acks, inward().ack_bytes)) {}

void Connection::send(TransferPtr transfer) {
  transfer->number = sent_++;
  unwritten_.push_back(transfer);
  sends_.push_back(std::move(transfer));
}

bool Connection::match_unexpected(const TransferPtr& receive) {
  const auto wanted = [&](const Incoming& incoming) {
    return !incoming.receive && incoming.envelope.tag == receive->request.tag;
  };
  if (const auto whole = std::ranges::find_if(unexpected_, wanted); whole != unexpected_.end()) {
    match(*whole, receive);
    received_.push_back(receive);
    unexpected_.erase(whole);
    return true;
  }
  if (incoming_ && wanted(*incoming_)) {
    match(*incoming_, receive);
    return true;
  }
  return false;
}

void Connection::match(Incoming& incoming, const TransferPtr& receive) {
  const Envelope& envelope = incoming.envelope;
  TransferRequest& request = receive->request;
  receive->matched = true;
  request.peer = peer_;
  if (!fits(envelope.call, request.call)) {
    const Members& members = liveness_.members();
    receive->error = std::make_exception_ptr(
        transfer_mismatch(envelope.call, peer_, request.call, members.rank, request.tag, members));
  } else if (incoming.moved > 0) {
    std::memcpy(request.bytes.data(), incoming.buffer.data(), incoming.moved);
  }
  incoming.buffer = {};
  incoming.receive = receive;
  acks_due_.push_back({.call = request.call, .number = envelope.number});
}

bool Connection::step() {
  if (aborted_) {
    return false;
  }
  bool moved = write_messages();
  moved = read_messages() || moved;
  moved = write_acks() || moved;
  moved = read_acks() || moved;
  if (moved) {
    liveness_.segment().status(peer_).p2p_event.notify();
  }
  return moved;
}

bool Connection::write_messages() {
  if (unwritten_.empty()) {
    return false;
  }
  Transfer& send = *unwritten_.front();
  const Bytes payload = send.request.bytes;
  send.announced =
      send.announced || out_.write(Envelope{send.request.call, send.number, payload.size(), send.request.tag});
  if (send.announced && send.moved < payload.size()) {
    const Bytes space = out_.next(std::min(kChunkBytes, payload.size() - send.moved));
    copier_.copy(payload.subspan(send.moved, space.size()), space.data());
    out_.advance(space.size());
    send.moved += space.size();
  }
  if (send.announced && send.moved == payload.size()) {
    send.written = true;
    end_if_done(unwritten_.front());
    unwritten_.pop_front();
  }
  return out_.publish();
}

void Connection::end_if_done(const TransferPtr& send) {
  if (send->written && send->matched) {
    queues_.ended.push_back(send);
    sends_.erase(std::ranges::find(sends_, queues_.ended.back()));
  }
}

bool Connection::begin_incoming() {
  const auto listens = [&](const TransferPtr& receive) {
    return receive->request.peer == peer_ || receive->request.peer == kAnySource;
  };
  Envelope envelope{};
  if (std::ranges::none_of(queues_.receives, listens) || !in_.read(envelope)) {
    return false;
  }
  incoming_ = Incoming{envelope};
  const auto receive = std::ranges::find_if(
      queues_.receives, [&](const TransferPtr& each) { return listens(each) && each->request.tag == envelope.tag; });
  if (receive == queues_.receives.end()) {
    incoming_->buffer.reserve(envelope.bytes);
  } else {
    match(*incoming_, *receive);
    queues_.receives.erase(receive);
  }
  return true;
}

bool Connection::read_messages() {
  if (!incoming_ && !begin_incoming()) {
    return false;
  }
  Incoming& incoming = *incoming_;
  const Bytes data = in_.next(std::min<size_t>(kChunkBytes, incoming.envelope.bytes - incoming.moved));
  if (!incoming.receive) {
    incoming.buffer.insert(incoming.buffer.end(), data.begin(), data.end());
  } else if (!incoming.receive->error) {
    const Bytes whole = incoming.receive->request.bytes;
    copy_out(data.data(), whole.subspan(incoming.moved, data.size()), whole.size());
  }
  in_.advance(data.size());
  incoming.moved += data.size();
  if (incoming.moved == incoming.envelope.bytes) {
    if (incoming.receive) {
      received_.push_back(incoming.receive);
    } else {
      unexpected_.push_back(std::move(incoming));
    }
    incoming_.reset();
  }
  return in_.publish();
}

bool Connection::write_acks() {
  while (!acks_due_.empty() && acks_out_.write(acks_due_.front())) {
    acks_due_.pop_front();
  }
  if (acks_due_.empty()) {
    std::ranges::move(received_, std::back_inserter(queues_.ended));
    received_.clear();
  }
  return acks_out_.publish();
}

bool Connection::read_acks() {
  if (sends_.empty()) {
    return false;
  }
  for (Envelope ack{}; acks_in_.read(ack);) {
    const TransferPtr send = *std::ranges::find(sends_, ack.number, &Transfer::number);
    send->matched = true;
    if (const TransferRequest& request = send->request; !fits(request.call, ack.call)) {
      const Members& members = liveness_.members();
      send->error =
          std::make_exception_ptr(transfer_mismatch(request.call, members.rank, ack.call, peer_, request.tag, members));
    }
    end_if_done(send);
  }
  return acks_in_.publish();
}

std::vector<TransferPtr> Connection::transfers() const {
  std::vector<TransferPtr> all(sends_.begin(), sends_.end());
  all.insert(all.end(), received_.begin(), received_.end());
  if (incoming_ && incoming_->receive) {
    all.push_back(incoming_->receive);
  }
  return all;
}

void Connection::abort(const std::function<PeerError(Operation)>& error) {
  // These receives succeed: they have all their data, and lack only an ack that nobody will read.
  std::ranges::move(received_, std::back_inserter(queues_.ended));
  received_.clear();
  for (const TransferPtr& transfer : transfers()) {
    transfer->error = std::make_exception_ptr(error(transfer->request.call.operation));
    queues_.ended.push_back(transfer);
  }
  unwritten_.clear();
  sends_.clear();
  incoming_.reset();
  unexpected_.clear();
  aborted_ = true;
  outward().aborted.store(1);
  liveness_.segment().status(peer_).p2p_event.notify();
}

}  // namespace rankwise::runtime
