#include "runtime/rpc/references.hpp"

namespace rankwise::rpc {

References::References(std::weak_ptr<Agent> agent, int rank, std::vector<std::string> names,
                       std::function<void(int, std::uint64_t)> release)
    : agent_(std::move(agent)),
      rank_(rank),
      names_(std::move(names)),
      release_(std::move(release)),
      loans_(names_.size(), Loans()) {}

/// With the lock held.
std::shared_ptr<Reference> References::enter(Reference reference, std::function<void()> last_words) {
  const Key key(reference.owner, reference.number);
  reference.agent = agent_;
  reference.owner_name = names_[reference.owner];
  reference.is_local = reference.owner == rank_;
  reference.lease = {nullptr, [self = shared_from_this(), key, last_words = std::move(last_words)](void* /*nothing*/) {
                       std::unique_lock lock(self->mutex_);
                       // The value may have been borrowed anew since the count fell to zero.
                       if (const auto found = self->known_.find(key);
                           found != self->known_.end() && found->second.expired()) {
                         self->known_.erase(found);
                       }
                       lock.unlock();
                       last_words();
                     }};
  auto shared = std::make_shared<Reference>(std::move(reference));
  known_[key] = shared;
  return shared;
}

std::shared_ptr<Reference> References::own(Value value, Ready ready) {
  const std::scoped_lock lock(mutex_);
  return enter({.owner = rank_, .number = ++numbers_, .value = std::move(value), .ready = std::move(ready)}, [] {});
}

void References::require_own(const Parcel& parcel, const std::function<std::string()>& where) const {
  for (const std::shared_ptr<Reference>& reference : parcel.references) {
    TORCH_CHECK_VALUE(reference, where(), ": a Remote has been moved from");
    TORCH_CHECK_VALUE(!reference->agent.owner_before(agent_) && !agent_.owner_before(reference->agent), where(),
                      ": a Remote belongs to another Worker of this process; fetch its value and pass that");
  }
}

Loan References::lend(const std::shared_ptr<Reference>& reference, int borrower) {
  const std::scoped_lock lock(mutex_);
  ++numbers_;
  if (std::optional<Loans>& loans = loans_[borrower]) {
    loans->emplace(numbers_, reference);
  }
  return {reference->owner, reference->number, numbers_};
}

std::shared_ptr<Reference> References::borrow(const Loan& loan, int lender) {
  const auto [owner, number, receipt] = loan;
  TORCH_CHECK(owner >= 0 && owner < std::ssize(names_), "a reference names rank ", owner, " of ", names_.size());
  const auto give_back = [release = release_, lender, receipt = receipt] { release(lender, receipt); };
  std::unique_lock lock(mutex_);
  const auto found = known_.find({owner, number});
  std::shared_ptr<Reference> reference = found == known_.end() ? nullptr : found->second.lock();
  if (!reference) {
    return enter({.owner = owner, .number = number}, give_back);
  }
  lock.unlock();
  give_back();
  return reference;
}

void References::end_loan(int borrower, std::uint64_t loan) {
  Loans::node_type ended;
  const std::scoped_lock lock(mutex_);
  if (std::optional<Loans>& loans = loans_[borrower]) {
    ended = loans->extract(loan);
  }
}

void References::write_off(int borrower) {
  std::optional<Loans> ended;
  const std::scoped_lock lock(mutex_);
  ended.swap(loans_[borrower]);
}

const std::string& owner_of(const Reference& reference) { return reference.owner_name; }

const Value& local_value(const Reference& reference) {
  TORCH_CHECK_VALUE(reference.is_local, "Remote::local: the value is on worker \"", reference.owner_name,
                    "\"; fetch it, or pass the Remote to a function there");
  TORCH_CHECK(reference.value.object, "worker \"", reference.owner_name,
              "\" has freed the value, because a worker that passed the Remote on was lost");
  reference.ready.order_current_streams();
  return reference.value;
}

}  // namespace rankwise::rpc
