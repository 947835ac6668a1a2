#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "runtime/backend/shm/members.hpp"
#include "tensor/dtype.hpp"

namespace rankwise::shm {

using Bytes = std::span<std::byte>;
using Clock = std::chrono::steady_clock;
using Timeout = std::chrono::milliseconds;

/// At most `most` bytes from `offset` on, and none beyond the end.
inline Bytes part(Bytes bytes, size_t offset, size_t most) {
  return offset < bytes.size() ? bytes.subspan(offset, std::min(most, bytes.size() - offset)) : Bytes();
}

enum class Operation : std::uint8_t {
  kBarrier,
  kBroadcast,
  kReduce,
  kAllReduce,
  kSparseAllReduce,
  kAllGather,
  kReduceScatter,
  kGather,
  kScatter,
  kAllToAll,
  kSend,
  kReceive
};

enum class Reduction : std::uint8_t { kNone, kSum, kAverage, kProduct, kMin, kMax, kAnd, kOr, kXor, kPremultipliedSum };

/// What every rank must say alike in one collective. It crosses between processes as bytes.
struct Call {
  Operation operation = Operation::kBarrier;
  Reduction reduction = Reduction::kNone;
  tensor::DType dtype = tensor::DType::kU8;
  tensor::DType arithmetic =
      tensor::DType::kU8;  ///< How a reduction reads the bytes: the parts of a complex number, for one.
  std::int32_t root = -1;
  std::int64_t count = 0;     ///< Elements in one rank's tensor, or in all the pieces of an uneven call.
  std::uint32_t tensors = 1;  ///< Above one in a coalesced call.
  std::uint32_t sizes = 0;    ///< A hash of the sizes that `count` does not tell.

  bool operator==(const Call&) const = default;
};

/// The calls of some ranks do not fit together. No output was written, and the group stays usable.
struct Disagreement : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A peer is dead, has left or has not answered, or this rank has closed the group.
struct PeerError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

std::string_view name_of(Operation operation);
std::string_view name_of(Reduction reduction);

/// Throws Disagreement unless `calls`, one for each rank, are all alike. `number` counts the group's collectives.
void require_agreement(std::span<const Call> calls, const Members& members, std::uint64_t number);

/// In an all-to-all, the bytes that one rank sends to a peer, and the bytes that it expects from that peer.
struct Dealing {
  std::uint64_t sends = 0;
  std::uint64_t expects = 0;
};

/// `tables[a][b]` is what rank a means to do with rank b. Throws Disagreement unless each expects what is sent to it.
void require_agreement(std::span<const Dealing* const> tables, const Call& call, const Members& members,
                       std::uint64_t number);

/// Whether a message fits the tensor that is to receive it.
inline bool fits(const Call& send, const Call& receive) {
  return send.dtype == receive.dtype && send.count == receive.count;
}

/// The error that both ends raise when it does not.
Disagreement misfit(const Call& send, int sender, const Call& receive, int receiver, int tag, const Members& members);

/// `peers` is a phrase such as "rank 2".
PeerError timed_out(const Members& members, Operation operation, Timeout timeout, std::string_view peers);

/// `cause` is a clause such as "rank 2 is dead".
PeerError lost_peer(const Members& members, Operation operation, std::string_view cause);

/// For a collective after one that ended in `failure`.
PeerError unusable(const Members& members, Operation operation, std::string_view failure);

PeerError group_closed(const Members& members, Operation operation);

}  // namespace rankwise::shm
