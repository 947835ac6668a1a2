#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

// Groups of ranks, and sums whose bits do not depend on the number of ranks.
namespace rankwise {
namespace runtime {
class PartialSum;
}  // namespace runtime

/// A set of ranks, with all of c10d's collectives. Rankwise's groups are thread-safe, and run collectives in the order
/// of the calls, which must be the same on all members. Reductions follow one pairwise tree over the ranks. Failures
/// of communication throw c10::DistBackendError from `wait()`. Dropping the last reference leaves the group.
using Group = c10::intrusive_ptr<c10d::Backend>;

/// How long a call waits for a peer that is alive but does not join it.
inline constexpr std::chrono::milliseconds kDefaultTimeout = std::chrono::minutes(30);

/// The group of all ranks that `rankwise run`, torchrun, mpirun or srun has started: in shared memory on one host, and
/// over MPI on several. A process started by none of them is a group of one. Every rank must call it, equally often.
[[nodiscard]] Group join(std::chrono::milliseconds timeout = kDefaultTimeout);

/// A group of some ranks of `parent`, numbered in the order given. The listed ranks must call with the same list; other
/// ranks get null. `parent` must come from `join` or `subgroup`.
[[nodiscard]] Group subgroup(const Group& parent, const std::vector<int>& ranks);

/// Adds ordered reductions and the checking of calls to another backend, such as NCCL, which moves tensors on `device`.
/// Nothing else may use that backend afterwards.
[[nodiscard]] Group ordered(Group backend, c10::Device device = c10::kCPU,
                            std::chrono::milliseconds timeout = kDefaultTimeout);

/// Sums `leaves` tensors by one pairwise tree, with the same bits however many ranks share them and on any backend.
///
/// Rank r holds the r-th of equal runs of leaves, and adds them in order. It keeps at most 2 log2(leaves) partial sums.
/// Half precision is summed in float32 and rounded once. Not thread-safe.
class TreeSum {
 public:
  /// Throws c10::ValueError unless the group's size divides `leaves`.
  TreeSum(Group group, std::int64_t leaves);
  TreeSum(TreeSum&&) noexcept;
  TreeSum& operator=(TreeSum&&) noexcept;
  ~TreeSum();

  /// Copies the leaf. All leaves, on all ranks, must have one shape, dtype and kind of device.
  void add(const at::Tensor& leaf);

  // After its last leaf, every rank must call the same one of these two. Both block, and reset the sum for reuse.
  [[nodiscard]] at::Tensor all_reduce();
  /// This rank's part of the sum, as `tensor_split(world_size)` cuts the first dimension.
  [[nodiscard]] at::Tensor reduce_scatter();

 private:
  std::unique_ptr<runtime::PartialSum> take();

  Group group_;
  std::int64_t leaves_per_rank_;
  std::int64_t added_ = 0;
  std::vector<std::int64_t> shape_;
  at::ScalarType dtype_ = at::kFloat;
  c10::Device device_ = c10::kCPU;
  std::unique_ptr<runtime::PartialSum> sum_;
};

}  // namespace rankwise
