#pragma once

#include <mutex>

#include "runtime/rpc/message.hpp"

namespace rankwise::runtime {

/// What all Remotes of one worker for one value share.
struct Reference {
  std::weak_ptr<Agent> agent{};
  int owner = 0;
  std::uint64_t number = 0;
  std::string owner_name{};
  bool is_local = false;
  AnyValue value{};  ///< Set only at the owner.
  ReadyEvents ready{};
  std::shared_ptr<void> registration{};  ///< Its deleter unregisters the reference and ends its lease.
};

/// Counts references across workers. Thread-safe.
///
/// A worker that sends a reference grants a lease: it holds its own reference until the receiver has dropped the one
/// made from it. A receiver that already has one ends the new lease at once. So the leases for a value form a tree with
/// the owner at its root, and messages need no order.
class References : public std::enable_shared_from_this<References> {
 public:
  /// `release(grantor, lease)` tells a worker that a lease has ended. Called from any thread, with no lock held.
  References(std::weak_ptr<Agent> agent, int rank, std::vector<std::string> names,
             std::function<void(int, std::uint64_t)> release)
      : agent_(std::move(agent)),
        rank_(rank),
        names_(std::move(names)),
        release_(std::move(release)),
        leases_(names_.size(), Leases()) {}

  std::shared_ptr<Reference> own(AnyValue value, ReadyEvents ready);

  /// Throws c10::ValueError unless the references are all this worker's.
  void require_own(const Payload& payload, const std::function<std::string()>& where) const;

  Lease grant(const std::shared_ptr<Reference>& reference, int holder);
  std::shared_ptr<Reference> accept(const Lease& lease, int grantor);

  // The next two may destroy values, and so run any code.
  void end_lease(int holder, std::uint64_t lease);
  /// Ends all leases of a worker, including later ones.
  void end_all_leases(int holder);

 private:
  using Key = std::pair<int, std::uint64_t>;
  using Leases = std::map<std::uint64_t, std::shared_ptr<Reference>>;

  std::shared_ptr<Reference> add(Reference reference, std::function<void()> on_release);

  std::weak_ptr<Agent> agent_;
  int rank_;
  std::vector<std::string> names_;
  std::function<void(int, std::uint64_t)> release_;
  std::mutex mutex_;
  std::map<Key, std::weak_ptr<Reference>> known_;
  std::vector<std::optional<Leases>> leases_;  ///< By holder. Empty after `end_all_leases`.
  std::uint64_t numbers_ = 0;
};

}  // namespace rankwise::runtime
