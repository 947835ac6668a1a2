#include "runtime/rpc/references.hpp"

namespace rankwise::runtime {

/// The caller must hold the lock.
std::shared_ptr<Reference> References::add(Reference reference, std::function<void()> on_release) {
  const Key key(reference.owner, reference.number);
  reference.agent = agent_;
  reference.owner_name = names_[reference.owner];
  reference.is_local = reference.owner == rank_;
  reference.registration = {
      nullptr, [self = shared_from_this(), key, on_release = std::move(on_release)](void* /*nothing*/) {
        std::unique_lock lock(self->mutex_);
        // The value may have been leased again since the count fell to zero.
        if (const auto found = self->known_.find(key); found != self->known_.end() && found->second.expired()) {
          self->known_.erase(found);
        }
        lock.unlock();
        on_release();
      }};
  auto shared = std::make_shared<Reference>(std::move(reference));
  known_[key] = shared;
  return shared;
}

std::shared_ptr<Reference> References::own(AnyValue value, ReadyEvents ready) {
  const std::scoped_lock lock(mutex_);
  return add({.owner = rank_, .number = ++numbers_, .value = std::move(value), .ready = std::move(ready)}, [] {});
}

void References::require_own(const Payload& payload, const std::function<std::string()>& where) const {
  for (const std::shared_ptr<Reference>& reference : payload.references) {
    TORCH_CHECK_VALUE(reference, where(), ": a Remote has been moved from");
    TORCH_CHECK_VALUE(!reference->agent.owner_before(agent_) && !agent_.owner_before(reference->agent), where(),
                      ": a Remote belongs to another Worker of this process; fetch its value and pass that");
  }
}

Lease References::grant(const std::shared_ptr<Reference>& reference, int holder) {
  const std::scoped_lock lock(mutex_);
  ++numbers_;
  if (std::optional<Leases>& leases = leases_[holder]) {
    leases->emplace(numbers_, reference);
  }
  return {reference->owner, reference->number, numbers_};
}

std::shared_ptr<Reference> References::accept(const Lease& lease, int grantor) {
  const auto [owner, number, lease_number] = lease;
  TORCH_CHECK(owner >= 0 && owner < std::ssize(names_), "a reference names rank ", owner, " of ", names_.size());
  const auto release_lease = [release = release_, grantor, lease_number = lease_number] {
    release(grantor, lease_number);
  };
  std::unique_lock lock(mutex_);
  const auto found = known_.find({owner, number});
  std::shared_ptr<Reference> reference = found == known_.end() ? nullptr : found->second.lock();
  if (!reference) {
    return add({.owner = owner, .number = number}, release_lease);
  }
  lock.unlock();
  release_lease();
  return reference;
}

void References::end_lease(int holder, std::uint64_t lease) {
  Leases::node_type ended;
  const std::scoped_lock lock(mutex_);
  if (std::optional<Leases>& leases = leases_[holder]) {
    ended = leases->extract(lease);
  }
}

void References::end_all_leases(int holder) {
  std::optional<Leases> ended;
  const std::scoped_lock lock(mutex_);
  ended.swap(leases_[holder]);
}

const std::string& owner_of(const Reference& reference) { return reference.owner_name; }

const AnyValue& local_value(const Reference& reference) {
  TORCH_CHECK_VALUE(reference.is_local, "Remote::local: the value is on worker \"", reference.owner_name,
                    "\"; fetch it, or pass the Remote to a function there");
  TORCH_CHECK(reference.value.object, "worker \"", reference.owner_name,
              "\" has freed the value, because a worker that passed the Remote on was lost");
  reference.ready.order_current_streams();
  return reference.value;
}

}  // namespace rankwise::runtime
