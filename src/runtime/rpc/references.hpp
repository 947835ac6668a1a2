#pragma once

#include <mutex>

#include "runtime/rpc/message.hpp"

namespace rankwise::rpc {

/// What all Remotes of one worker for one value share.
struct Reference {
  std::weak_ptr<Agent> agent{};
  int owner = 0;
  std::uint64_t number = 0;
  std::string owner_name{};
  bool is_local = false;
  Value value{};  ///< Only at the owner.
  Ready ready{};
  std::shared_ptr<void> lease{};  ///< Dropping it takes the reference off the books.
};

/// Counts references across workers. Thread-safe.
///
/// A worker that sends a reference lends it: it holds its own until the receiver has dropped the one made from it. A
/// receiver that has one already ends the new loan at once. So the loans for a value form a tree with the owner at its
/// root, and no order among messages is needed.
class References : public std::enable_shared_from_this<References> {
 public:
  /// `release(lender, loan)` tells a lender that a loan has ended. It is called from any thread, with no lock held.
  References(std::weak_ptr<Agent> agent, int rank, std::vector<std::string> names,
             std::function<void(int, std::uint64_t)> release);

  std::shared_ptr<Reference> own(Value value, Ready ready);

  /// Throws c10::ValueError unless the references are all this worker's.
  void require_own(const Parcel& parcel, const std::function<std::string()>& where) const;

  Loan lend(const std::shared_ptr<Reference>& reference, int borrower);
  std::shared_ptr<Reference> borrow(const Loan& loan, int lender);

  // These may destroy values, and with that run any code.
  void end_loan(int borrower, std::uint64_t loan);
  /// Ends all loans to a worker, now and later.
  void write_off(int borrower);

 private:
  using Key = std::pair<int, std::uint64_t>;
  using Loans = std::map<std::uint64_t, std::shared_ptr<Reference>>;

  std::shared_ptr<Reference> enter(Reference reference, std::function<void()> last_words);

  std::weak_ptr<Agent> agent_;
  int rank_;
  std::vector<std::string> names_;
  std::function<void(int, std::uint64_t)> release_;
  std::mutex mutex_;
  std::map<Key, std::weak_ptr<Reference>> known_;
  std::vector<std::optional<Loans>> loans_;  ///< By borrower. Empty for one that is written off.
  std::uint64_t numbers_ = 0;
};

}  // namespace rankwise::rpc
