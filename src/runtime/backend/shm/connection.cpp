#include "runtime/backend/shm/route.hpp"

#include <algorithm>
#include <cstring>

namespace rankwise::shm {
namespace {

/// The reader can begin on one piece while the writer copies the next.
constexpr size_t kPiece = size_t{32} << 10U;

}  // namespace

Route::Route(const Seat& seat, int peer, Desk& desk)
    : seat_(seat),
      peer_(peer),
      desk_(desk),
      out_(PipeEnd::writer(outward().messages, seat.segment().pipe(seat.members().rank, peer))),
      in_(PipeEnd::reader(inward().messages, seat.segment().pipe(peer, seat.members().rank))),
      receipts_out_(PipeEnd::writer(outward().receipts, outward().receipt_bytes)),
      receipts_in_(PipeEnd::reader(inward().receipts, inward().receipt_bytes)) {}

void Route::send(TransferPtr transfer) {
  transfer->number = sent_++;
  unwritten_.push_back(transfer);
  sends_.push_back(std::move(transfer));
}

bool Route::claim(const TransferPtr& receive) {
  const auto wanted = [&](const Arrival& arrival) {
    return !arrival.receive && arrival.envelope.tag == receive->letter.tag;
  };
  if (const auto whole = std::ranges::find_if(set_aside_, wanted); whole != set_aside_.end()) {
    match(*whole, receive);
    received_.push_back(receive);
    set_aside_.erase(whole);
    return true;
  }
  if (arriving_ && wanted(*arriving_)) {
    match(*arriving_, receive);
    return true;
  }
  return false;
}

void Route::match(Arrival& arrival, const TransferPtr& receive) {
  const Envelope& envelope = arrival.envelope;
  Letter& letter = receive->letter;
  receive->matched = true;
  letter.peer = peer_;
  if (!fits(envelope.call, letter.call)) {
    const Members& members = seat_.members();
    receive->error =
        std::make_exception_ptr(misfit(envelope.call, peer_, letter.call, members.rank, letter.tag, members));
  } else if (arrival.moved > 0) {
    std::memcpy(letter.bytes.data(), arrival.aside.data(), arrival.moved);
  }
  arrival.aside = {};
  arrival.receive = receive;
  receipts_due_.push_back({.call = letter.call, .number = envelope.number});
}

bool Route::step() {
  if (cut_) {
    return false;
  }
  bool moved = write_messages();
  moved = read_messages() || moved;
  moved = write_receipts() || moved;
  moved = read_receipts() || moved;
  if (moved) {
    seat_.segment().presence(peer_).mail.ring();
  }
  return moved;
}

bool Route::write_messages() {
  if (unwritten_.empty()) {
    return false;
  }
  Transfer& send = *unwritten_.front();
  const Bytes payload = send.letter.bytes;
  send.announced =
      send.announced || out_.write(Envelope{send.letter.call, send.number, payload.size(), send.letter.tag});
  if (send.announced && send.moved < payload.size()) {
    const Bytes room = out_.next(std::min(kPiece, payload.size() - send.moved));
    copier_.copy(payload.subspan(send.moved, room.size()), room.data());
    out_.advance(room.size());
    send.moved += room.size();
  }
  if (send.announced && send.moved == payload.size()) {
    send.written = true;
    end_if_done(unwritten_.front());
    unwritten_.pop_front();
  }
  return out_.publish();
}

void Route::end_if_done(const TransferPtr& send) {
  if (send->written && send->matched) {
    desk_.ended.push_back(send);
    sends_.erase(std::ranges::find(sends_, desk_.ended.back()));
  }
}

bool Route::begin_arrival() {
  const auto listens = [&](const TransferPtr& receive) {
    return receive->letter.peer == peer_ || receive->letter.peer == kAnySource;
  };
  Envelope envelope{};
  if (std::ranges::none_of(desk_.receives, listens) || !in_.read(envelope)) {
    return false;
  }
  arriving_ = Arrival{envelope};
  const auto receive = std::ranges::find_if(
      desk_.receives, [&](const TransferPtr& each) { return listens(each) && each->letter.tag == envelope.tag; });
  if (receive == desk_.receives.end()) {
    arriving_->aside.reserve(envelope.bytes);
  } else {
    match(*arriving_, *receive);
    desk_.receives.erase(receive);
  }
  return true;
}

bool Route::read_messages() {
  if (!arriving_ && !begin_arrival()) {
    return false;
  }
  Arrival& arrival = *arriving_;
  const Bytes data = in_.next(std::min<size_t>(kPiece, arrival.envelope.bytes - arrival.moved));
  if (!arrival.receive) {
    arrival.aside.insert(arrival.aside.end(), data.begin(), data.end());
  } else if (!arrival.receive->error) {
    const Bytes whole = arrival.receive->letter.bytes;
    copy_out(data.data(), whole.subspan(arrival.moved, data.size()), whole.size());
  }
  in_.advance(data.size());
  arrival.moved += data.size();
  if (arrival.moved == arrival.envelope.bytes) {
    if (arrival.receive) {
      received_.push_back(arrival.receive);
    } else {
      set_aside_.push_back(std::move(arrival));
    }
    arriving_.reset();
  }
  return in_.publish();
}

bool Route::write_receipts() {
  while (!receipts_due_.empty() && receipts_out_.write(receipts_due_.front())) {
    receipts_due_.pop_front();
  }
  if (receipts_due_.empty()) {
    std::ranges::move(received_, std::back_inserter(desk_.ended));
    received_.clear();
  }
  return receipts_out_.publish();
}

bool Route::read_receipts() {
  if (sends_.empty()) {
    return false;
  }
  for (Envelope receipt{}; receipts_in_.read(receipt);) {
    const TransferPtr send = *std::ranges::find(sends_, receipt.number, &Transfer::number);
    send->matched = true;
    if (const Letter& letter = send->letter; !fits(letter.call, receipt.call)) {
      const Members& members = seat_.members();
      send->error =
          std::make_exception_ptr(misfit(letter.call, members.rank, receipt.call, peer_, letter.tag, members));
    }
    end_if_done(send);
  }
  return receipts_in_.publish();
}

std::vector<TransferPtr> Route::transfers() const {
  std::vector<TransferPtr> all(sends_.begin(), sends_.end());
  all.insert(all.end(), received_.begin(), received_.end());
  if (arriving_ && arriving_->receive) {
    all.push_back(arriving_->receive);
  }
  return all;
}

void Route::cut(const std::function<PeerError(Operation)>& error) {
  // These have all their data, and lack only a receipt that nobody will read.
  std::ranges::move(received_, std::back_inserter(desk_.ended));
  received_.clear();
  for (const TransferPtr& transfer : transfers()) {
    transfer->error = std::make_exception_ptr(error(transfer->letter.call.operation));
    desk_.ended.push_back(transfer);
  }
  unwritten_.clear();
  sends_.clear();
  arriving_.reset();
  set_aside_.clear();
  cut_ = true;
  outward().cut.store(1);
  seat_.segment().presence(peer_).mail.ring();
}

}  // namespace rankwise::shm
