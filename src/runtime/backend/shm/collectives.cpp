#include "runtime/backend/shm/collectives.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "runtime/backend/shm/reduce.hpp"

namespace rankwise::shm {
namespace {

/// Up to here every rank reduces all of the data itself, which saves a round.
constexpr size_t kReducedWhole = size_t{16} << 10U;

void put(Bytes bytes, std::byte* to) {
  if (!bytes.empty()) {
    std::memcpy(to, bytes.data(), bytes.size());
  }
}

size_t whole_lines(size_t bytes) { return (bytes + kLine - 1) / kLine * kLine; }

size_t largest(std::span<const Bytes> pieces) { return std::ranges::max(pieces, {}, &Bytes::size).size(); }

}  // namespace

Collectives::Collectives(Seat& seat, Timeout timeout)
    : seat_(seat),
      segment_(seat.segment()),
      rank_(seat.members().rank),
      size_(seat.members().size()),
      inputs_(size_),
      factors_(size_) {
  barrier({.timeout = timeout});
  calls_ = 0;
  seat.count_cores();
}

void Collectives::open(const Request& request) {
  if (!failure_.empty()) {
    throw unusable(seat_.members(), request.call.operation, failure_);
  }
  request_ = request;
  ++calls_;
}

void Collectives::first_round(std::uint64_t detail) {
  Notice& own = segment_.notice(rank_, round_ + 1);
  own.call = request_.call;
  own.detail = detail;
  next_round();
  seat_.carry_on();
  bool alike = true;
  for (int peer = 0; peer < size_; ++peer) {
    const Notice& notice = segment_.notice(peer, round_);
    alike = alike && notice.call == request_.call;
    factors_[peer] = std::bit_cast<double>(notice.detail);
  }
  if (!alike) {
    // Different calls have taken different turns. No rank reads this round's data, so all can start afresh.
    slot_turn_ = cell_turn_ = 0;
    std::vector<Call> calls(size_);
    for (int peer = 0; peer < size_; ++peer) {
      calls[peer] = segment_.notice(peer, round_).call;
    }
    require_agreement(calls, seat_.members(), calls_);
  }
}

void Collectives::next_round() {
  // The store releases this rank's slot and the loads acquire the others'. The Doorbell needs them to be seq_cst too.
  ++round_;
  segment_.notice(rank_, round_).round.store(round_);
  Spin spin(seat_.crowded());
  Clock::time_point deadline{};
  for (int peer = 0; peer < size_; ++peer) {
    while (peer != rank_ && segment_.notice(peer, round_).round.load() != round_) {
      if (!spin.again()) {
        deadline = deadline == Clock::time_point() ? deadline_after(request_.timeout) : deadline;
        sleep_for(peer, deadline);
      }
    }
  }
  // The last rank to come never sleeps, so it is enough that those who have not slept wake the others.
  if (deadline == Clock::time_point()) {
    segment_.round_bell().ring();
  } else {
    seat_.note_waiting_for(std::nullopt);
  }
}

void Collectives::sleep_for(int peer, Clock::time_point deadline) {
  const auto has_come = [&](int rank) { return segment_.notice(rank, round_).round.load() == round_; };
  std::vector<int> missing;
  std::vector<int> lost;
  for (int rank = peer; rank < size_; ++rank) {
    // In this order, since a rank may come and then leave.
    const bool gone = !has_come(rank) && (seat_.is_gone(rank) || segment_.presence(rank).out_of_step.load() != 0);
    if (!has_come(rank)) {
      (gone ? lost : missing).push_back(rank);
    }
  }
  const auto abandon = [&](const PeerError& error) {
    failure_ = error.what();
    segment_.presence(rank_).out_of_step.store(1);
    segment_.round_bell().ring();
    return error;
  };
  const Operation operation = request_.call.operation;
  if (seat_.has_left()) {
    throw abandon(group_closed(seat_.members(), operation));
  }
  if (!lost.empty()) {
    throw abandon(seat_.lost(operation, lost));
  }
  if (!missing.empty() && Clock::now() >= deadline) {
    throw abandon(seat_.late(operation, request_.timeout, missing));
  }
  seat_.note_waiting_for(peer);
  segment_.round_bell().sleep_unless([&] { return has_come(peer); }, kWatchPeriod);
}

std::byte* Collectives::offer(int rank, std::uint64_t round, size_t bytes) const {
  return bytes <= sizeof(Notice::small) ? segment_.notice(rank, round).small.data() : segment_.slot(rank, slot_turn_);
}

std::uint64_t Collectives::largest_detail() const {
  std::uint64_t most = 0;
  for (int peer = 0; peer < size_; ++peer) {
    most = std::max(most, segment_.notice(peer, round_).detail);
  }
  return most;
}

void Collectives::barrier(const Request& request) {
  open(request);
  first_round(0);
}

void Collectives::share(const Request& request, Bytes own, std::span<const Bytes> from) {
  open(request);
  const size_t step = segment_.slot_bytes();
  const bool swaps = size_ == 2 && request.call.root < 0;
  size_t total = 0;
  std::ranges::for_each(from, [&](Bytes piece) { total += piece.size(); });
  size_t longest = 0;
  for (size_t offset = 0; offset == 0 || offset < longest; offset += step) {
    const Bytes offered = part(own, offset, step);
    ++slot_turn_;
    if (std::byte* place = offer(rank_, round_ + 1, own.size()); swaps) {
      put(offered, place);
    } else if (size_ > 1) {
      copier_.copy(offered, place);
    }
    if (offset == 0) {
      first_round(own.size());
      longest = largest_detail();
    } else {
      next_round();
    }
    // The own piece comes first, while it is still in the cache. Each rank then starts with another peer.
    copy_out(offered.data(), part(from[rank_], offset, step), total);
    for (int turn = 1; turn < size_; ++turn) {
      const int peer = (rank_ + turn) % size_;
      copy_out(offer(peer, round_, from[peer].size()), part(from[peer], offset, step), total);
    }
  }
}

template <typename PieceFor>
void Collectives::fill_cells(const PieceFor& piece_for) {
  ++cell_turn_;
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_) {
      put(piece_for(peer), segment_.cell(rank_, peer, cell_turn_));
    }
  }
}

void Collectives::deal(const Request& request, std::span<const Bytes> to, std::span<const Bytes> from) {
  open(request);
  std::vector<Dealing> table(size_);
  size_t total = 0;
  for (int peer = 0; peer < size_; ++peer) {
    table[peer] = {to[peer].size(), from[peer].size()};
    total += from[peer].size();
  }
  const size_t step = segment_.cell_bytes();
  size_t longest = 0;
  for (size_t offset = 0; offset == 0 || offset < longest; offset += step) {
    fill_cells([&](int peer) { return part(to[peer], offset, step); });
    if (offset == 0) {
      put(std::as_writable_bytes(std::span(table)), segment_.slot(rank_, ++slot_turn_));
      first_round(largest(to));
      longest = largest_detail();
      require_agreement_on(table);
    } else {
      next_round();
    }
    copy_out(part(to[rank_], offset, step).data(), part(from[rank_], offset, step), total);
    for (int turn = 1; turn < size_; ++turn) {
      const int peer = (rank_ + turn) % size_;
      copy_out(segment_.cell(peer, rank_, cell_turn_), part(from[peer], offset, step), total);
    }
  }
}

void Collectives::require_agreement_on(std::span<const Dealing> own) {
  std::vector<const Dealing*> tables(size_);
  for (int peer = 0; peer < size_; ++peer) {
    tables[peer] = peer == rank_ ? own.data() : reinterpret_cast<const Dealing*>(segment_.slot(peer, slot_turn_));
  }
  require_agreement(tables, request_.call, seat_.members(), calls_);
}

void Collectives::all_reduce(const Request& request, Bytes data) {
  open(request);
  const bool wanted = request.call.root < 0 || request.call.root == rank_;
  if (data.size() * (size_ - 1) <= kReducedWhole) {
    reduce_whole(data, wanted);
  } else {
    reduce_in_shares(data, wanted);
  }
}

void Collectives::reduce_whole(Bytes data, bool wanted) {
  ++slot_turn_;
  if (size_ > 1) {
    put(data, offer(rank_, round_ + 1, data.size()));
  }
  first_round(std::bit_cast<std::uint64_t>(request_.factor));
  for (int peer = 0; peer < size_; ++peer) {
    inputs_[peer] = peer == rank_ ? data.data() : offer(peer, round_, data.size());
  }
  if (wanted && (size_ > 1 || request_.factor != 1)) {
    reduce({request_.call.arithmetic, request_.call.reduction, inputs_, factors_}, data.size(), data.data());
  }
}

// The data passes in chunks of one share for each rank, and rank r reduces share r. In round n a rank's cells hold its
// inputs to chunk n, and its slot holds its result for chunk n - 1.
void Collectives::reduce_in_shares(Bytes data, bool wanted) {
  const size_t share = std::min(segment_.cell_bytes(), whole_lines((data.size() + size_ - 1) / size_));
  const size_t chunk = share * size_;
  for (size_t offset = 0; offset < data.size() + chunk; offset += chunk) {
    if (offset < data.size()) {
      fill_cells([&](int peer) { return part(data, offset + (peer * share), share); });
    }
    if (offset == 0) {
      first_round(std::bit_cast<std::uint64_t>(request_.factor));
    } else {
      next_round();
    }
    // These lines were read a moment ago, so they are written through the cache whatever the size.
    for (int turn = 1; turn < size_ && offset > 0 && wanted; ++turn) {
      const int peer = (rank_ + turn) % size_;
      copy_out(segment_.slot(peer, slot_turn_), part(data, offset - chunk + (peer * share), share), 0);
    }
    if (offset < data.size()) {
      const Bytes own = part(data, offset + (rank_ * share), share);
      reduce_cells(own, segment_.slot(rank_, ++slot_turn_), wanted ? own.data() : nullptr);
    }
  }
}

void Collectives::reduce_scatter(const Request& request, std::span<const Bytes> pieces, Bytes output) {
  open(request);
  const size_t longest = largest(pieces);
  const size_t step = segment_.cell_bytes();
  for (size_t offset = 0; offset == 0 || offset < longest; offset += step) {
    fill_cells([&](int peer) { return part(pieces[peer], offset, step); });
    if (offset == 0) {
      first_round(std::bit_cast<std::uint64_t>(request_.factor));
    } else {
      next_round();
    }
    reduce_cells(part(pieces[rank_], offset, step), part(output, offset, step).data(), nullptr);
  }
}

void Collectives::reduce_cells(Bytes own, std::byte* output, std::byte* copy) {
  for (int peer = 0; peer < size_; ++peer) {
    inputs_[peer] = peer == rank_ ? own.data() : segment_.cell(peer, rank_, cell_turn_);
  }
  reduce({request_.call.arithmetic, request_.call.reduction, inputs_, factors_}, own.size(), output, copy);
}

}  // namespace rankwise::shm
