#include "shm/collectives.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "shm/reduce.hpp"

namespace rankwise::shm {
namespace {

/// Up to here every rank reduces all of the data itself, which saves a round.
const size_t kReducedWhole = getenv("T_WHOLE") ? atoi(getenv("T_WHOLE")) * 1024 : 16 * 1024;

void put(Bytes bytes, std::byte* to) {
  if (!bytes.empty() && bytes.data() != to) {
    std::memcpy(to, bytes.data(), bytes.size());
  }
}

void take(const std::byte* from, Bytes bytes) {
  if (!bytes.empty()) {
    std::memcpy(bytes.data(), from, bytes.size());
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
  bool alike = true;
  for (int peer = 0; peer < size_; ++peer) {
    const Notice& notice = segment_.notice(peer, round_);
    alike = alike && notice.call == request_.call;
    factors_[peer] = std::bit_cast<double>(notice.detail);
  }
  if (!alike) {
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

std::byte* Collectives::box(int rank, std::uint64_t round, size_t bytes) const {
  return bytes <= sizeof(Notice::small) ? segment_.notice(rank, round).small.data() : segment_.slot(rank, round);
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
  size_t longest = 0;
  for (size_t offset = 0; offset == 0 || offset < longest; offset += step) {
    const Bytes offered = part(own, offset, step);
    if (size_ > 1) {
      put(offered, outbox(own.size()));
    }
    if (offset == 0) {
      first_round(own.size());
      longest = largest_detail();
    } else {
      next_round();
    }
    // The own piece comes first, while it is still in the cache. Each rank then starts with another peer.
    if (!from[rank_].empty()) {
      put(offered, part(from[rank_], offset, step).data());
    }
    for (int turn = 1; turn < size_; ++turn) {
      const int peer = (rank_ + turn) % size_;
      take(inbox(peer, from[peer].size()), part(from[peer], offset, step));
    }
  }
}

void Collectives::deal(const Request& request, std::span<const Bytes> to, std::span<const Bytes> from) {
  open(request);
  // A slot is a table of sizes, in the first round only, and then a cell for each peer.
  const size_t table = whole_lines(size_ * sizeof(Dealing));
  const size_t cell = (segment_.slot_bytes() - table) / size_ / kLine * kLine;
  size_t longest = 0;
  for (size_t offset = 0; offset == 0 || offset < longest; offset += cell) {
    std::byte* slot = segment_.slot(rank_, round_ + 1);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) {
        put(part(to[peer], offset, cell), slot + table + (peer * cell));
      }
    }
    if (offset == 0) {
      for (int peer = 0; peer < size_; ++peer) {
        reinterpret_cast<Dealing*>(slot)[peer] = {to[peer].size(), from[peer].size()};
      }
      first_round(largest(to));
      longest = largest_detail();
      std::vector<const Dealing*> tables(size_);
      for (int peer = 0; peer < size_; ++peer) {
        tables[peer] = reinterpret_cast<const Dealing*>(segment_.slot(peer, round_));
      }
      require_agreement(tables, request.call, seat_.members(), calls_);
    } else {
      next_round();
    }
    put(part(to[rank_], offset, cell), part(from[rank_], offset, cell).data());
    for (int turn = 1; turn < size_; ++turn) {
      const int peer = (rank_ + turn) % size_;
      take(segment_.slot(peer, round_) + table + (rank_ * cell), part(from[peer], offset, cell));
    }
  }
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
  if (size_ > 1) {
    put(data, outbox(data.size()));
  }
  first_round(std::bit_cast<std::uint64_t>(request_.factor));
  for (int peer = 0; peer < size_; ++peer) {
    inputs_[peer] = peer == rank_ ? data.data() : inbox(peer, data.size());
  }
  if (wanted && (size_ > 1 || request_.factor != 1)) {
    reduce({request_.call.arithmetic, request_.call.reduction, inputs_, factors_}, data.size(), data.data());
  }
}

// The data passes in chunks of one cell for each rank, and rank r reduces cell r. In round n a slot holds its rank's
// inputs to chunk n in the cells of the others, and in its own cell the result for chunk n - 1.
void Collectives::reduce_in_shares(Bytes data, bool wanted) {
  const size_t cell = std::min(segment_.slot_bytes() / size_ / kLine * kLine, whole_lines((data.size() / size_) + 1));
  const size_t chunk = cell * size_;
  for (size_t offset = 0; offset < data.size() + chunk; offset += chunk) {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) {
        put(part(data, offset + (peer * cell), cell), segment_.slot(rank_, round_ + 1) + (peer * cell));
      }
    }
    if (offset == 0) {
      first_round(std::bit_cast<std::uint64_t>(request_.factor));
    } else {
      next_round();
    }
    for (int turn = 1; turn < size_ && offset > 0 && wanted; ++turn) {
      const int peer = (rank_ + turn) % size_;
      take(segment_.slot(peer, round_) + (peer * cell), part(data, offset - chunk + (peer * cell), cell));
    }
    const Bytes own = part(data, offset + (rank_ * cell), cell);
    reduce_from_peers(own.data(), rank_ * cell, own.size(), segment_.slot(rank_, round_ + 1) + (rank_ * cell),
                      wanted ? own.data() : nullptr);
  }
}

void Collectives::reduce_scatter(const Request& request, std::span<const Bytes> pieces, Bytes output) {
  open(request);
  const size_t longest = largest(pieces);
  const size_t cell = std::min(segment_.slot_bytes() / size_ / kLine * kLine, whole_lines(longest + 1));
  for (size_t offset = 0; offset == 0 || offset < longest; offset += cell) {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) {
        put(part(pieces[peer], offset, cell), segment_.slot(rank_, round_ + 1) + (peer * cell));
      }
    }
    if (offset == 0) {
      first_round(std::bit_cast<std::uint64_t>(request_.factor));
    } else {
      next_round();
    }
    const Bytes own = part(pieces[rank_], offset, cell);
    reduce_from_peers(own.data(), rank_ * cell, own.size(), part(output, offset, cell).data(), nullptr);
  }
}

void Collectives::reduce_from_peers(const std::byte* own, size_t slot_offset, size_t bytes, std::byte* output,
                                    std::byte* copy) {
  for (int peer = 0; peer < size_; ++peer) {
    inputs_[peer] = peer == rank_ ? own : segment_.slot(peer, round_) + slot_offset;
  }
  reduce({request_.call.arithmetic, request_.call.reduction, inputs_, factors_}, bytes, output, copy);
}

}  // namespace rankwise::shm
