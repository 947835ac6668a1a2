#pragma once

#include <atomic>
#include <mutex>
#include <set>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "runtime/backend/engine.hpp"

namespace rankwise::comm {

/// Bytes over another c10d::Backend, with errors that name the peer. Thread-safe.
class Wire {
 public:
  struct Setup {
    c10::intrusive_ptr<c10d::Backend> backend{};
    Members members{};
    c10::Device device = c10::kCPU;
    /// Optional. A rank that fails leaves the cause here, for those who would otherwise blame that rank.
    c10::intrusive_ptr<c10d::Store> store{};
  };

  /// A call on the backend, or the reason that it could not be made.
  struct Leg {
    int peer = shm::kAnySource;
    c10::intrusive_ptr<c10d::Work> work{};
    std::exception_ptr refusal{};
  };

  /// The waits of one call, which another thread can end.
  class Flight {
   public:
    Flight(Wire& wire, Operation operation);
    Flight(const Flight&) = delete;
    Flight& operator=(const Flight&) = delete;
    ~Flight();

    /// Throws shm::PeerError, or on a wire without tags the backend's own error.
    void await(const Leg& leg, Timeout timeout, shm::Clock::time_point deadline);

    /// Makes `await` throw: that it has timed out, or without a timeout that the group is closed.
    void abort(std::optional<Timeout> timeout);

   private:
    void throw_if_aborted();

    Wire& wire_;
    Operation operation_;
    std::mutex mutex_;
    Leg current_;
    bool aborted_ = false;
    std::optional<Timeout> overdue_;
  };

  explicit Wire(Setup setup);

  [[nodiscard]] const Members& members() const { return setup_.members; }
  [[nodiscard]] c10::Device device() const { return setup_.device; }
  [[nodiscard]] c10d::Backend& backend() const { return *setup_.backend; }

  /// Whether the backend is known to match messages by tag, and to keep them apart from each other. Then all traffic is
  /// messages, and a failure has one peer. Any other backend, such as NCCL, gets an all-to-all for each exchange.
  [[nodiscard]] bool has_tags() const { return has_tags_; }

  Leg send(Bytes bytes, int peer, int tag);
  Leg receive(Bytes bytes, int peer, int tag);

  /// Sends `to[r]` to each rank r, this one included, and takes `from[r]` from it. Both sides must know the sizes. The
  /// pieces lie on `place`.
  void exchange(const Request& request, std::span<const Bytes> to, std::span<const Bytes> from, c10::Device place);

  [[nodiscard]] std::optional<int> awaited() const;

  /// Throws shm::PeerError after any timeout, since a backend cannot take back what was posted.
  void require_in_step(Operation operation);

  /// Aborts every Flight, now and later.
  void close();

  /// Tags below this one are the exchanges'.
  static constexpr int kFirstFreeTag = 1;

  /// MPI counts the bytes of a message in an int.
  static constexpr size_t kLongestLeg = size_t{1} << 30U;

 private:
  void exchange_packed(const Request& request, std::span<const Bytes> to, std::span<const Bytes> from,
                       c10::Device place);
  shm::PeerError late(Operation operation, Timeout timeout, int peer);
  shm::PeerError lost(Operation operation, int peer, std::string_view detail);

  Setup setup_;
  bool has_tags_;
  std::atomic<int> awaited_{shm::kAnySource};
  std::mutex mutex_;
  std::set<Flight*> flights_;
  bool closed_ = false;
  std::string timeout_;  ///< The error of the first call that timed out.
};

/// The name of the backend in mpi.hpp.
inline constexpr const char* kMpiBackendName = "rankwise-mpi";

}  // namespace rankwise::comm
