#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <vector>

#include "runtime/backend/engine.hpp"

namespace c10d {
struct ReduceOp;
}  // namespace c10d

namespace rankwise::comm {

/// What a rank gives to a collective, or gets from it.
struct Side {
  c10::SmallVector<at::Tensor, 1> tensors{};
  std::vector<std::int64_t> splits{};  ///< If not empty, the one tensor is cut into runs of so many elements.
};

/// One collective with its arguments checked, ready to run on any engine.
struct Plan {
  Call call{};
  double factor = 1;
  Side in{};
  Side out{};

  /// Whether the call has one tensor, which is on `out` if this rank's is written and otherwise on `in`.
  [[nodiscard]] bool is_in_place() const {
    return call.operation == Operation::kBroadcast || call.operation == Operation::kReduce ||
           call.operation == Operation::kAllReduce || call.operation == Operation::kSparseAllReduce;
  }

  [[nodiscard]] const at::Tensor& tensor() const { return (out.tensors.empty() ? in : out).tensors.front(); }
  [[nodiscard]] at::TensorList results() const {
    return is_in_place() && out.tensors.empty() ? in.tensors : out.tensors;
  }
};

using Plans = std::vector<Plan>;

/// Makes the Plan for each form of c10d's calls. Throws c10::Error for arguments that are wrong whatever the other
/// ranks do. A root is a rank of the group.
class Planner {
 public:
  Planner(const Members& members, Operation operation) : members_(members), operation_(operation) {}

  [[nodiscard]] Plan broadcast(const at::Tensor& tensor, std::int64_t root) const;

  /// With a root, it is `reduce`.
  [[nodiscard]] Plan all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op,
                                std::optional<std::int64_t> root = std::nullopt) const;

  /// With a root, it is `gather`, and only the root has outputs.
  [[nodiscard]] Plan all_gather(Side outputs, const at::Tensor& input,
                                std::optional<std::int64_t> root = std::nullopt) const;

  [[nodiscard]] Plan scatter(const at::Tensor& output, Side inputs, std::int64_t root) const;
  [[nodiscard]] Plan reduce_scatter(const at::Tensor& output, Side inputs, const c10d::ReduceOp& op) const;
  [[nodiscard]] Plan all_to_all(Side outputs, Side inputs) const;

  /// A send or a receive.
  [[nodiscard]] shm::Letter letter(const at::Tensor& tensor, std::optional<int> peer, int tag) const;

  /// One tensor for each rank.
  [[nodiscard]] Side list(const std::vector<at::Tensor>& tensors) const;

  /// A tensor that holds one of `piece`'s size for each rank.
  [[nodiscard]] Side stack(const at::Tensor& whole, const at::Tensor& piece) const;

  /// A tensor with so many rows for each rank, or equally many if `rows` is empty.
  [[nodiscard]] Side rows(const at::Tensor& whole, const std::vector<std::int64_t>& rows) const;

  /// The single entry of one of c10d's lists, which once had one for each device of a process.
  template <typename T>
  [[nodiscard]] const T& only(const std::vector<T>& entries) const {
    require_count(entries.size(), 1, "entries in the outer list; use a coalesced form for several tensors");
    return entries.front();
  }

  void require_count(size_t got, size_t expected, std::string_view what) const;

  /// Lets the first plan speak for all, so that ranks find any disagreement before they write an output.
  void coalesce(Plans& plans) const;

 private:
  [[noreturn]] void refuse(const std::string& why) const;
  void set_call(Plan& plan, const at::Tensor& model, std::optional<std::int64_t> root = std::nullopt) const;
  void require_usable(const at::Tensor& tensor, bool written) const;
  void set_sizes(Plan& plan, const Side& pieces, const at::Tensor& own) const;
  void set_reduction(Plan& plan, const c10d::ReduceOp& op) const;
  [[nodiscard]] int rank_named(std::int64_t rank, std::string_view role) const;

  const Members& members_;
  Operation operation_;
};

}  // namespace rankwise::comm
