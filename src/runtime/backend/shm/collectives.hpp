#pragma once

#include <string>
#include <vector>

#include "runtime/backend/shm/copy.hpp"
#include "runtime/backend/shm/liveness.hpp"

namespace rankwise::runtime {

/// One rank's arguments to a collective.
struct Request {
  CallSpec call{};
  Timeout timeout{};
  double factor = 1;  ///< This rank's factor in PREMUL_SUM.
};

/// Collectives on bytes. Every member must make the same calls in the same order, one at a time.
///
/// Every collective is made of rounds. In a round each rank fills its slot or its cells, publishes the round's number,
/// waits until all have done so, and reads what is there for it. A rank that has seen round n from all knows that they
/// have finished with round n - 1, so two sets of buffers are enough, and it fills the next while slower ranks still
/// read.
///
/// The first round carries the call itself. So all ranks see a Disagreement, and do so before any output is written.
/// After a PeerError the ranks are out of step, and every later call throws. Inputs are only read, and must not overlap
/// outputs, except that a rank's own piece may be in place.
class Collectives {
 public:
  /// Returns once all members have joined.
  Collectives(Liveness& liveness, Timeout timeout);

  void barrier(const Request& request);

  /// Each rank contributes `own`. `from[r]` receives the contribution of rank r, or is empty to skip it.
  void all_gather(const Request& request, Bytes own, std::span<const Bytes> from);

  /// `to[r]` goes to rank r, and `from[r]` comes from it.
  void all_to_all(const Request& request, std::span<const Bytes> to, std::span<const Bytes> from);

  /// Reduces in place: on the call's root if it has one, otherwise on all ranks.
  void all_reduce(const Request& request, Bytes data);

  /// `output` is the reduction of all ranks' pieces for this one. All ranks must give the same sizes.
  void reduce_scatter(const Request& request, std::span<const Bytes> pieces, Bytes output);

 private:
  void begin_call(const Request& request);
  void first_round(std::uint64_t detail);
  void next_round();
  void reduction_round(size_t offset);
  void sleep_until_arrival(int peer, Clock::time_point deadline);

  /// Where a rank puts `bytes` bytes for all peers in the given round. A few bytes go into its round header.
  [[nodiscard]] std::byte* send_buffer(int rank, std::uint64_t round, size_t bytes) const;
  [[nodiscard]] std::uint64_t largest_detail() const;

  template <typename PieceFor>
  void fill_cells(const PieceFor& piece_for);
  void reduce_whole(Bytes data, bool wanted);
  void reduce_in_shards(Bytes data, bool wanted);
  void reduce_cells(Bytes own, std::byte* output, std::byte* copy);

  Liveness& liveness_;
  const Segment& segment_;
  int rank_;
  int size_;
  std::uint64_t round_ = 0;  ///< The last round that this rank has published.
  std::uint64_t slot_phase_ = 0;
  std::uint64_t cell_phase_ = 0;
  std::uint64_t calls_ = 0;
  AdaptiveCopier copier_;
  Request request_;
  std::string failure_;
  // One entry for each rank. Members, so that small calls allocate nothing.
  std::vector<const std::byte*> inputs_;
  std::vector<double> factors_;
};

}  // namespace rankwise::runtime
