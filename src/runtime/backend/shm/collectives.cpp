#include "runtime/backend/shm/collectives.hpp"

#include <cstring>

#include "runtime/backend/shm/reduce.hpp"

namespace rankwise::runtime {
namespace {

/// Up to this size every rank reduces all of the data itself, which saves a round.
constexpr size_t kReducedWhole = size_t{16} << 10U;

void copy_in(Bytes bytes, std::byte* to) {
  if (!bytes.empty()) {
    std::memcpy(to, bytes.data(), bytes.size());
  }
}

size_t largest(std::span<const Bytes> pieces) { return std::ranges::max(pieces, {}, &Bytes::size).size(); }

}  // namespace

Collectives::Collectives(Liveness& liveness, Timeout timeout)
    : liveness_(liveness),
      segment_(liveness.segment()),
      rank_(liveness.members().rank),
      size_(liveness.members().size()),
      inputs_(size_),
      factors_(size_) {
  barrier({.timeout = timeout});
  calls_ = 0;
  liveness.count_cores();
}

void Collectives::begin_call(const Request& request) {
  if (!failure_.empty()) {
    throw out_of_step_error(liveness_.members(), request.call.operation, failure_);
  }
  request_ = request;
  ++calls_;
}

void Collectives::first_round(std::uint64_t detail) {
  RoundHeader& own = segment_.header(rank_, round_ + 1);
  own.call = request_.call;
  own.detail = detail;
  next_round();
  liveness_.clear_blame();
  bool all_equal = true;
  for (int peer = 0; peer < size_; ++peer) {
    const RoundHeader& header = segment_.header(peer, round_);
    all_equal = all_equal && header.call == request_.call;
    factors_[peer] = std::bit_cast<double>(header.detail);
  }
  if (!all_equal) {
    // Different calls have advanced different phases. No rank reads this round's data, so all can reset them.
    slot_phase_ = cell_phase_ = 0;
    std::vector<CallSpec> calls(size_);
    for (int peer = 0; peer < size_; ++peer) {
      calls[peer] = segment_.header(peer, round_).call;
    }
    require_agreement(calls, liveness_.members(), calls_);
  }
}

void Collectives::next_round() {
  // The store releases this rank's slot and the loads acquire the others'. The EventCount needs them to be seq_cst too.
  ++round_;
  segment_.header(rank_, round_).round.store(round_);
  Spin spin(liveness_.oversubscribed());
  Clock::time_point deadline{};
  for (int peer = 0; peer < size_; ++peer) {
    while (peer != rank_ && segment_.header(peer, round_).round.load() != round_) {
      if (!spin.again()) {
        deadline = deadline == Clock::time_point() ? deadline_after(request_.timeout) : deadline;
        sleep_until_arrival(peer, deadline);
      }
    }
  }
  // The last rank to arrive never sleeps, so it is enough that ranks which have not slept wake the others.
  if (deadline == Clock::time_point()) {
    segment_.round_event().notify();
  } else {
    liveness_.note_waiting_for(std::nullopt);
  }
}

void Collectives::reduction_round(size_t offset) {
  offset == 0 ? first_round(std::bit_cast<std::uint64_t>(request_.factor)) : next_round();
}

void Collectives::sleep_until_arrival(int peer, Clock::time_point deadline) {
  const auto has_arrived = [&](int rank) { return segment_.header(rank, round_).round.load() == round_; };
  std::vector<int> missing;
  std::vector<int> lost;
  for (int rank = peer; rank < size_; ++rank) {
    // Arrival is checked again after liveness, since a rank may arrive and then leave.
    const bool gone = !has_arrived(rank) && (liveness_.is_gone(rank) || segment_.status(rank).out_of_step.load() != 0);
    if (!has_arrived(rank)) {
      (gone ? lost : missing).push_back(rank);
    }
  }
  const auto abandon = [&](const PeerError& error) {
    failure_ = error.what();
    segment_.status(rank_).out_of_step.store(1);
    segment_.round_event().notify();
    return error;
  };
  const Operation operation = request_.call.operation;
  if (liveness_.has_left()) {
    throw abandon(group_closed(liveness_.members(), operation));
  }
  if (!lost.empty()) {
    throw abandon(liveness_.lost_error(operation, lost));
  }
  if (!missing.empty() && Clock::now() >= deadline) {
    throw abandon(liveness_.timeout_error(operation, request_.timeout, missing));
  }
  liveness_.note_waiting_for(peer);
  segment_.round_event().sleep_unless([&] { return has_arrived(peer); }, kLivenessPeriod);
}

std::byte* Collectives::send_buffer(int rank, std::uint64_t round, size_t bytes) const {
  return bytes <= sizeof(RoundHeader::inline_data) ? segment_.header(rank, round).inline_data.data()
                                                   : segment_.slot(rank, slot_phase_);
}

std::uint64_t Collectives::largest_detail() const {
  std::uint64_t most = 0;
  for (int peer = 0; peer < size_; ++peer) {
    most = std::max(most, segment_.header(peer, round_).detail);
  }
  return most;
}

void Collectives::barrier(const Request& request) {
  begin_call(request);
  first_round(0);
}

void Collectives::all_gather(const Request& request, Bytes own, std::span<const Bytes> from) {
  begin_call(request);
  const size_t step = segment_.slot_bytes();
  const bool swaps = size_ == 2 && request.call.root < 0;
  size_t total = 0;
  std::ranges::for_each(from, [&](Bytes piece) { total += piece.size(); });
  size_t longest = 0;
  for (size_t offset = 0; offset == 0 || offset < longest; offset += step) {
    const Bytes outgoing = slice(own, offset, step);
    ++slot_phase_;
    if (std::byte* place = send_buffer(rank_, round_ + 1, own.size()); swaps) {
      copy_in(outgoing, place);
    } else if (size_ > 1) {
      copier_.copy(outgoing, place);
    }
    if (offset == 0) {
      first_round(own.size());
      longest = largest_detail();
    } else {
      next_round();
    }
    // This rank's piece comes first, while it is still in the cache. Each rank then starts with another peer.
    copy_out(outgoing.data(), slice(from[rank_], offset, step), total);
    for (int hop = 1; hop < size_; ++hop) {
      const int peer = (rank_ + hop) % size_;
      copy_out(send_buffer(peer, round_, from[peer].size()), slice(from[peer], offset, step), total);
    }
  }
}

template <typename PieceFor>
void Collectives::fill_cells(const PieceFor& piece_for) {
  ++cell_phase_;
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_) {
      copy_in(piece_for(peer), segment_.cell(rank_, peer, cell_phase_));
    }
  }
}

void Collectives::all_to_all(const Request& request, std::span<const Bytes> to, std::span<const Bytes> from) {
  begin_call(request);
  std::vector<ExchangeSizes> table(size_);
  size_t total = 0;
  for (int peer = 0; peer < size_; ++peer) {
    table[peer] = {to[peer].size(), from[peer].size()};
    total += from[peer].size();
  }
  const auto sizes_of = [&](int peer) {
    return peer == rank_ ? table.data() : reinterpret_cast<const ExchangeSizes*>(segment_.slot(peer, slot_phase_));
  };
  const size_t step = segment_.cell_bytes();
  size_t longest = 0;
  for (size_t offset = 0; offset == 0 || offset < longest; offset += step) {
    fill_cells([&](int peer) { return slice(to[peer], offset, step); });
    if (offset == 0) {
      copy_in(std::as_writable_bytes(std::span(table)), segment_.slot(rank_, ++slot_phase_));
      first_round(largest(to));
      longest = largest_detail();
      require_agreement(sizes_of, request_.call, liveness_.members(), calls_);
    } else {
      next_round();
    }
    copy_out(slice(to[rank_], offset, step).data(), slice(from[rank_], offset, step), total);
    for (int hop = 1; hop < size_; ++hop) {
      const int peer = (rank_ + hop) % size_;
      copy_out(segment_.cell(peer, rank_, cell_phase_), slice(from[peer], offset, step), total);
    }
  }
}

void Collectives::all_reduce(const Request& request, Bytes data) {
  begin_call(request);
  const bool wanted = request.call.root < 0 || request.call.root == rank_;
  if (data.size() * (size_ - 1) <= kReducedWhole) {
    reduce_whole(data, wanted);
  } else {
    reduce_in_shards(data, wanted);
  }
}

void Collectives::reduce_whole(Bytes data, bool wanted) {
  ++slot_phase_;
  if (size_ > 1) {
    copy_in(data, send_buffer(rank_, round_ + 1, data.size()));
  }
  reduction_round(0);
  for (int peer = 0; peer < size_; ++peer) {
    inputs_[peer] = peer == rank_ ? data.data() : send_buffer(peer, round_, data.size());
  }
  if (wanted && (size_ > 1 || request_.factor != 1)) {
    reduce({request_.call.arithmetic, request_.call.reduction, inputs_, factors_}, data.size(), data.data());
  }
}

// The data passes in chunks of one shard for each rank, and rank r reduces shard r. In round n a rank's cells hold its
// inputs to chunk n, and its slot holds its result for chunk n - 1.
void Collectives::reduce_in_shards(Bytes data, bool wanted) {
  const size_t shard = std::min(segment_.cell_bytes(), round_up((data.size() + size_ - 1) / size_, kCacheLine));
  const size_t chunk = shard * size_;
  for (size_t offset = 0; offset < data.size() + chunk; offset += chunk) {
    if (offset < data.size()) {
      fill_cells([&](int peer) { return slice(data, offset + (peer * shard), shard); });
    }
    reduction_round(offset);
    // These cache lines were just read, so they are written through the cache whatever the size.
    for (int hop = 1; hop < size_ && offset > 0 && wanted; ++hop) {
      const int peer = (rank_ + hop) % size_;
      copy_out(segment_.slot(peer, slot_phase_), slice(data, offset - chunk + (peer * shard), shard), 0);
    }
    if (offset < data.size()) {
      const Bytes own = slice(data, offset + (rank_ * shard), shard);
      reduce_cells(own, segment_.slot(rank_, ++slot_phase_), wanted ? own.data() : nullptr);
    }
  }
}

void Collectives::reduce_scatter(const Request& request, std::span<const Bytes> pieces, Bytes output) {
  begin_call(request);
  const size_t longest = largest(pieces);
  const size_t step = segment_.cell_bytes();
  for (size_t offset = 0; offset == 0 || offset < longest; offset += step) {
    fill_cells([&](int peer) { return slice(pieces[peer], offset, step); });
    reduction_round(offset);
    reduce_cells(slice(pieces[rank_], offset, step), slice(output, offset, step).data(), nullptr);
  }
}

void Collectives::reduce_cells(Bytes own, std::byte* output, std::byte* copy) {
  for (int peer = 0; peer < size_; ++peer) {
    inputs_[peer] = peer == rank_ ? own.data() : segment_.cell(peer, rank_, cell_phase_);
  }
  reduce({request_.call.arithmetic, request_.call.reduction, inputs_, factors_}, own.size(), output, copy);
}

}  // namespace rankwise::runtime
