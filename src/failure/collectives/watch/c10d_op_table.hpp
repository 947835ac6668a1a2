#pragma once

#include <ATen/core/TensorBase.h>

#include <span>
#include <string_view>
#include <vector>

#include "failure/collectives/calls.hpp"
#include "failure/collectives/watch/weak_tensor.hpp"

// The c10d operators, and how each one's arguments map to the data that ranks send and receive.
namespace rankwise::failure {

/// How an operator's tensors are shared out among the ranks.
enum class Packing : std::uint8_t {
  kListed,  ///< Inputs or outputs that differ by peer have one tensor for each peer.
  kFlat,    ///< Inputs or outputs that differ by peer are tensors with one range for each peer.
};

struct Operator {
  std::string_view name;
  Operation operation;
  Packing packing = Packing::kListed;
  bool is_coalesced = false;  ///< The operator's lists hold the tensors of several calls, which are logged as one.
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
struct BufferRange {
  size_t buffer;
  std::int64_t first;
  std::int64_t count;
};

/// The memory behind a call's payloads. Everything is empty if data is not watched.
struct CallBuffers {
  std::vector<WeakTensor> buffers;  ///< The first `send_only` are only sent. The backend may write the rest.
  size_t send_only = 0;
  bool is_async = false;  ///< The program runs on while the backend has the buffers.
  std::vector<std::vector<BufferRange>> sent;
  std::vector<std::vector<BufferRange>> expected;
};

/// Fills in the dtype, shapes and payloads of `call`, which must have its group, operation and root. `member` is this
/// rank within the group. Arguments that the backend will refuse are described as far as they make sense.
CallBuffers describe_buffers(const Operator& op, const OperatorArguments& arguments, int member, bool wants_data,
                             Call& call);

}  // namespace rankwise::failure
