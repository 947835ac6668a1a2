#pragma once

#include <ATen/core/TensorBase.h>

#include <span>
#include <string_view>
#include <vector>

#include "failure/collectives/calls.hpp"
#include "failure/collectives/watch/weak_tensor.hpp"

namespace rankwise::failure {

/// How an operator's tensors are shared out among the ranks.
enum class Packing : std::uint8_t {
  kListed,  ///< Where a side differs by peer, it has a tensor for each.
  kFlat,    ///< Each tensor of such a side holds a stretch for every peer.
};

struct Operator {
  std::string_view name;
  Operation operation;
  Packing packing = Packing::kListed;
  bool is_coalesced = false;  ///< Its lists hold the tensors of several calls, which are logged as one.
};

/// The c10d operators that communicate.
std::span<const Operator> c10d_operators();

/// An operator's arguments. An operator that works in place has the same tensors on both sides.
struct OperatorArguments {
  std::vector<at::TensorBase> outputs;  ///< Lists of lists are joined.
  std::vector<at::TensorBase> inputs;
  std::vector<std::int64_t> output_splits;
  std::vector<std::int64_t> input_splits;
};

/// `count` elements of a buffer from number `first`, in row-major order.
struct Stretch {
  size_t buffer;
  std::int64_t first;
  std::int64_t count;
};

/// The memory behind a call's parcels. All is empty if the data is not looked at.
struct Cargo {
  std::vector<WeakTensor> buffers;  ///< First those that are only sent, then those that the backend may write.
  size_t send_only = 0;
  bool is_lent = false;  ///< The program runs on while the backend has the buffers.
  std::vector<std::vector<Stretch>> sent;
  std::vector<std::vector<Stretch>> expected;
};

/// Fills in the dtype, shapes and parcels of `call`, which has its group, operation and root. `member` is this rank's
/// place in the group. Arguments that the backend will refuse are described as far as they make sense.
Cargo plan_call(const Operator& op, const OperatorArguments& arguments, int member, bool wants_data, Call& call);

}  // namespace rankwise::failure
