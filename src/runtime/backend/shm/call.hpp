#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <numeric>
#include <stdexcept>

#include "failure/blame/backend_error.hpp"
#include "tensor/dtype.hpp"

// The description of a call, and the errors that calls end in. All engines share these.
namespace rankwise::runtime {

/// The ranks of a group. Code numbers them from 0 within the group; errors use their ranks in the whole job.
struct Members {
  int rank = 0;
  std::vector<int> in_job{};

  /// The group of all ranks of a job.
  static Members all(int rank, int size) {
    Members members{rank, std::vector<int>(size)};
    std::iota(members.in_job.begin(), members.in_job.end(), 0);
    return members;
  }

  [[nodiscard]] int size() const { return static_cast<int>(in_job.size()); }

  [[nodiscard]] std::vector<int> job_ranks(std::span<const int> ranks) const {
    std::vector<int> found(ranks.size());
    std::ranges::transform(ranks, found.begin(), [&](int each) { return in_job[each]; });
    return found;
  }

  /// How an error begins, such as "all_reduce on rank 2 of 4".
  [[nodiscard]] std::string where(std::string_view operation) const {
    const bool is_whole_job = std::ranges::is_sorted(in_job) && in_job.back() == size() - 1;
    return failure::describe_call(operation, in_job[rank], size(), !is_whole_job);
  }

  /// A whole error message, with one of the clauses of backend_error.hpp.
  [[nodiscard]] std::string error(std::string_view operation, const auto& clause) const {
    return where(operation) + ": " + failure::describe(clause);
  }
};

using Bytes = std::span<std::byte>;
using Clock = std::chrono::steady_clock;
using Timeout = std::chrono::milliseconds;

/// `now + timeout`, which stays in range for a timeout that means "never".
inline Clock::time_point deadline_after(Timeout timeout) {
  return Clock::now() + std::min<Timeout>(timeout, std::chrono::years(50));
}

constexpr size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

inline Bytes slice(Bytes bytes, size_t offset, size_t most) {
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

/// The arguments on which all ranks must agree in one collective. Copied between processes as bytes.
struct CallSpec {
  Operation operation = Operation::kBarrier;
  Reduction reduction = Reduction::kNone;
  tensor::DType dtype = tensor::DType::kU8;
  tensor::DType arithmetic = tensor::DType::kU8;  ///< The dtype that is reduced, such as that of a complex part.
  std::int32_t root = -1;
  std::int64_t count = 0;     ///< Elements in one rank's tensor, or in all the pieces of an uneven call.
  std::uint32_t tensors = 1;  ///< Above one in a coalesced call.
  std::uint32_t sizes = 0;    ///< A hash of the sizes that `count` does not determine.

  bool operator==(const CallSpec&) const = default;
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

/// Throws Disagreement unless `calls`, one for each rank, are all equal. `number` counts the group's collectives.
void require_agreement(std::span<const CallSpec> calls, const Members& members, std::uint64_t number);

/// In an all-to-all, the bytes that one rank sends to a peer, and the bytes that it expects from that peer.
struct ExchangeSizes {
  std::uint64_t sends = 0;
  std::uint64_t expects = 0;
};

/// `sizes_of(a)[b]` holds rank a's sizes for rank b. Throws Disagreement unless each rank expects what is sent to it.
void require_agreement(const std::function<const ExchangeSizes*(int)>& sizes_of, const CallSpec& call,
                       const Members& members, std::uint64_t number);

/// Whether a message fits the tensor that is to receive it.
inline bool fits(const CallSpec& send, const CallSpec& receive) {
  return send.dtype == receive.dtype && send.count == receive.count;
}

/// The error that both ends raise for a message that does not fit.
Disagreement transfer_mismatch(const CallSpec& send, int sender, const CallSpec& receive, int receiver, int tag,
                               const Members& members);

PeerError timed_out(const Members& members, Operation operation, const failure::PeerTimeout& clause);
PeerError lost_peer(const Members& members, Operation operation, const failure::LostPeer& clause);

/// The error of every call after one that failed with `first_error`.
PeerError out_of_step_error(const Members& members, Operation operation, std::string_view first_error);

PeerError group_closed(const Members& members, Operation operation);

inline constexpr int kAnySource = -1;

/// The arguments of a send or a receive.
struct TransferRequest {
  CallSpec call{};  ///< Its operation is kSend or kReceive.
  int peer = kAnySource;
  int tag = 0;
  Bytes bytes{};
  Timeout timeout{};  ///< Counts from when a thread begins to wait.
};

/// Called once, by any thread and with no lock held. Must not throw or block.
using Completion = std::function<void(int peer, std::exception_ptr error)>;

}  // namespace rankwise::runtime
