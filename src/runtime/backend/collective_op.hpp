#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>
#include <fmt/format.h>

#include "runtime/backend/engine.hpp"

namespace c10d {
struct ReduceOp;
}  // namespace c10d

// From the tensors of c10d's calls to checked operations on bytes.
namespace rankwise::runtime {

/// One rank's inputs to a collective, or its outputs.
struct OpTensors {
  c10::SmallVector<at::Tensor, 1> tensors{};
  std::vector<std::int64_t> splits{};  ///< If not empty, the sizes of the pieces of the one tensor.
};

/// One collective with its arguments checked, ready to run on any engine.
struct CollectiveOp {
  CallSpec call{};
  double factor = 1;
  OpTensors in{};
  OpTensors out{};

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

using CollectiveOps = std::vector<CollectiveOp>;

/// Checks the arguments of c10d's calls and builds their CollectiveOps. Throws c10::Error for arguments that are wrong
/// whatever the other ranks do. A root is a rank of the group.
class OpBuilder {
 public:
  OpBuilder(const Members& members, Operation operation) : members_(members), operation_(operation) {}

  [[nodiscard]] CollectiveOp broadcast(const at::Tensor& tensor, std::int64_t root) const;

  /// With a root, builds `reduce`.
  [[nodiscard]] CollectiveOp all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& reduce_op,
                                        std::optional<std::int64_t> root = std::nullopt) const;

  /// With a root, builds `gather`, in which only the root has outputs.
  [[nodiscard]] CollectiveOp all_gather(OpTensors outputs, const at::Tensor& input,
                                        std::optional<std::int64_t> root = std::nullopt) const;

  [[nodiscard]] CollectiveOp scatter(const at::Tensor& output, OpTensors inputs, std::int64_t root) const;
  [[nodiscard]] CollectiveOp reduce_scatter(const at::Tensor& output, OpTensors inputs,
                                            const c10d::ReduceOp& reduce_op) const;
  [[nodiscard]] CollectiveOp all_to_all(OpTensors outputs, OpTensors inputs) const;

  [[nodiscard]] TransferRequest transfer_request(const at::Tensor& tensor, std::optional<int> peer, int tag) const;

  [[nodiscard]] OpTensors list(const std::vector<at::Tensor>& tensors) const;

  /// A tensor that holds one of `piece`'s size for each rank.
  [[nodiscard]] OpTensors stack(const at::Tensor& whole, const at::Tensor& piece) const;

  /// A tensor with `rows[r]` rows for rank r, or equally many for all if `rows` is empty.
  [[nodiscard]] OpTensors rows(const at::Tensor& whole, const std::vector<std::int64_t>& rows) const;

  /// The single entry of a c10d argument list.
  template <typename T>
  [[nodiscard]] const T& only(const std::vector<T>& entries) const {
    require_count(entries.size(), 1, "entries in the outer list; use a coalesced form for several tensors");
    return entries.front();
  }

  void require_count(size_t actual, size_t expected, std::string_view what) const;

  /// Hashes all calls into the first, so that ranks find any disagreement before they write an output.
  void coalesce(CollectiveOps& ops) const;

 private:
  template <typename... Args>
  void refuse_if(bool fails, fmt::format_string<Args...> why, Args&&... args) const {
    if (fails) {
      refuse(fmt::format(why, std::forward<Args>(args)...));
    }
  }

  [[noreturn]] void refuse(const std::string& why) const;
  void set_call(CollectiveOp& op, const at::Tensor& like, std::optional<std::int64_t> root = std::nullopt) const;
  void require_usable(const at::Tensor& tensor, bool written) const;
  void set_sizes(CollectiveOp& op, const OpTensors& pieces, const at::Tensor& own) const;
  void set_reduction(CollectiveOp& op, const c10d::ReduceOp& reduce_op) const;
  [[nodiscard]] int checked_rank(std::int64_t rank, std::string_view role) const;

  const Members& members_;
  Operation operation_;
};

/// Runs one collective to its end: stages the tensors, calls the engine, and writes the outputs back.
void run_collective(const CollectiveOp& op, Engine& engine, Timeout timeout);

}  // namespace rankwise::runtime
