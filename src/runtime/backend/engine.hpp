#pragma once

#include <c10/core/Device.h>

#include <memory>
#include <optional>
#include <span>

#include "runtime/backend/shm/collectives.hpp"
#include "runtime/backend/shm/transfer.hpp"

namespace rankwise::comm {

using shm::Bytes;
using shm::Call;
using shm::Members;
using shm::Operation;
using shm::Reduction;
using shm::Request;
using shm::Timeout;

/// The means to get a call done that is under way. Thread-safe, and harmless once the call or its engine has ended.
class Errand {
 public:
  virtual ~Errand() = default;

  /// Gets the call to its end, unless another thread is doing so. `timeout` stands in for the group's.
  virtual void finish(std::optional<Timeout> timeout) = 0;

  /// For a caller that wants the call done, and will not wait for it.
  virtual void hurry() = 0;
};

/// Moves and reduces bytes that lie on `device()`. The collectives mean what those of shm::Collectives do, and are
/// called one at a time. All else is thread-safe.
class Engine {
 public:
  virtual ~Engine() = default;

  [[nodiscard]] virtual const Members& members() const = 0;
  [[nodiscard]] virtual c10::Device device() const { return c10::kCPU; }

  virtual void barrier(const Request& request) = 0;
  virtual void share(const Request& request, Bytes own, std::span<const Bytes> from) = 0;
  virtual void deal(const Request& request, std::span<const Bytes> to, std::span<const Bytes> from) = 0;
  virtual void all_reduce(const Request& request, Bytes data) = 0;
  virtual void reduce_scatter(const Request& request, std::span<const Bytes> pieces, Bytes output) = 0;

  virtual std::shared_ptr<Errand> post(const shm::Letter& letter, shm::Completion completion) = 0;

  // NCCL deadlocks unless the sends and receives that belong together are posted as one batch.
  [[nodiscard]] virtual bool needs_batches() const { return false; }
  virtual void begin_batch() {}
  virtual void end_batch() {}

  /// The rank for which a call now waits, if that is known.
  [[nodiscard]] virtual std::optional<int> awaited() const = 0;

  /// Gives sends `grace` to be received, and then fails all calls.
  virtual void close(Timeout grace) = 0;
};

}  // namespace rankwise::comm
