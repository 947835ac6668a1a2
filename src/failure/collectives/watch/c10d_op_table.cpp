#include "failure/collectives/watch/c10d_op_table.hpp"

namespace rankwise::failure {
namespace {

using Tensors = std::span<const at::TensorBase>;

constexpr std::array<Operator, 21> kOperators{{
    {"barrier", Operation::kBarrier},
    {"monitored_barrier_", Operation::kBarrier},
    {"broadcast_", Operation::kBroadcast},
    {"allreduce_", Operation::kAllReduce},
    {"allreduce_coalesced_", Operation::kAllReduce, Packing::kListed, true},
    {"reduce_", Operation::kReduce},
    {"allgather_", Operation::kAllGather},
    {"allgather_coalesced_", Operation::kAllGather, Packing::kListed, true},
    {"_allgather_base_", Operation::kAllGather, Packing::kFlat},
    {"allgather_into_tensor_coalesced_", Operation::kAllGather, Packing::kFlat, true},
    {"gather_", Operation::kGather},
    {"gather_into_tensor_", Operation::kGather, Packing::kFlat},
    {"scatter_", Operation::kScatter},
    {"reduce_scatter_", Operation::kReduceScatter},
    {"_reduce_scatter_base_", Operation::kReduceScatter, Packing::kFlat},
    {"reduce_scatter_tensor_coalesced_", Operation::kReduceScatter, Packing::kFlat, true},
    {"alltoall_", Operation::kAllToAll},
    {"alltoall_base_", Operation::kAllToAll, Packing::kFlat},
    {"send", Operation::kSend},
    {"recv_", Operation::kRecv},
    {"recv_any_source_", Operation::kRecv},
}};

// Special peers: one payload for each rank, and no payload at all.
constexpr int kEach = -2;
constexpr int kNobody = -3;

struct Route {
  int to;
  int from;
};

Route route_of(const Call& call, bool is_root) {
  const auto on_root = [&](int peer) { return is_root ? peer : kNobody; };
  const std::array<Route, 11> by_operation{{
      {kNobody, kNobody},               // barrier
      {on_root(kEveryone), call.root},  // broadcast
      {kEveryone, kEveryone},           // all_reduce
      {call.root, on_root(kEveryone)},  // reduce
      {kEveryone, kEach},               // all_gather
      {call.root, on_root(kEach)},      // gather
      {on_root(kEach), call.root},      // scatter
      {kEach, kEveryone},               // reduce_scatter
      {kEach, kEach},                   // all_to_all
      {call.root, kNobody},             // send
      {kNobody, call.root},             // recv
  }};
  return by_operation.at(static_cast<size_t>(call.operation));
}

/// The sending or the receiving half of a call.
struct Side {
  Tensors tensors;
  std::span<const std::int64_t> splits;
  size_t first_buffer;
  std::vector<Payload>& payloads;
  std::vector<std::vector<BufferRange>>* peer_ranges;  // Null if data is not watched.

  void open(int peer) const {
    payloads.push_back({.peer = peer});
    if (peer_ranges != nullptr) {
      peer_ranges->emplace_back();
    }
  }

  void add(size_t payload, size_t tensor, std::int64_t first, std::int64_t count) const {
    payloads[payload].count += count;
    if (peer_ranges != nullptr) {
      (*peer_ranges)[payload].push_back({first_buffer + tensor, first, count});
    }
  }

  void pack_whole(int peer, size_t first, size_t count) const {
    open(peer);
    for (size_t i = first; i < first + count; ++i) {
      add(payloads.size() - 1, i, 0, tensors[i].numel());
    }
    if (count == 1 && payloads.back().count > 0) {
      payloads.back().shape = tensors[first].sizes().vec();
    }
  }

  void pack_flat(int size) const {
    for (int peer = 0; peer < size; ++peer) {
      open(peer);
    }
    for (size_t i = 0; i < tensors.size(); ++i) {
      const std::int64_t numel = tensors[i].numel();
      const std::int64_t row = numel > 0 && tensors[i].dim() > 0 ? numel / tensors[i].size(0) : numel;
      std::int64_t first = 0;
      for (int peer = 0; peer < size; ++peer) {
        const std::int64_t count =
            std::ssize(splits) == size ? std::clamp<std::int64_t>(splits[peer], 0, numel) * row : numel / size;
        add(peer, i, first, count);
        first += count;
      }
    }
  }

  void pack(int peer, Packing packing, int size) const {
    if (peer == kNobody || tensors.empty()) {
      return;
    }
    if (peer != kEach) {
      pack_whole(peer, 0, tensors.size());
    } else if (packing == Packing::kFlat) {
      pack_flat(size);
    } else if (tensors.size() % size == 0) {
      const size_t share = tensors.size() / size;
      for (int each = 0; each < size; ++each) {
        pack_whole(each, each * share, share);
      }
    }
  }
};

/// The tensors whose shapes must agree on all ranks. Listed tensors need not, nor those of an all-to-all or a message.
Tensors alike_on_every_rank(const Operator& op, const OperatorArguments& arguments) {
  switch (op.operation) {
    case Operation::kBroadcast:
    case Operation::kAllReduce:
    case Operation::kReduce:
      return arguments.inputs;
    case Operation::kAllGather:
    case Operation::kGather:
      return op.packing == Packing::kFlat ? arguments.inputs : Tensors();
    case Operation::kReduceScatter:
      return op.packing == Packing::kFlat ? arguments.outputs : Tensors();
    default:
      return {};
  }
}

}  // namespace

std::span<const Operator> c10d_operators() { return kOperators; }

CallBuffers describe_buffers(const Operator& op, const OperatorArguments& arguments, int member, bool wants_data,
                             Call& call) {
  const Route route = route_of(call, member == call.root);
  const Tensors inputs = route.to == kNobody ? Tensors() : arguments.inputs;
  // Backends may use a reduction's tensor for partial results on every rank.
  const Tensors outputs = route.from == kNobody && op.operation != Operation::kReduce ? Tensors() : arguments.outputs;
  if (inputs.empty() && outputs.empty()) {
    return {};
  }
  const at::TensorBase& typical = inputs.empty() ? outputs[0] : inputs[0];
  call.dtype =
      std::string(typical.is_sparse() ? "sparse " : "").append(c10::getDtypeNames(typical.scalar_type()).first);
  for (const at::TensorBase& tensor : alike_on_every_rank(op, arguments)) {
    call.shapes.push_back(tensor.sizes().vec());
  }
  // Unless coalesced, extra tensors stand for several devices of one rank, which PyTorch no longer supports.
  const bool is_single = (route.to == kEach || inputs.size() <= 1) && (route.from == kEach || outputs.size() <= 1);
  if (!is_single && !op.is_coalesced) {
    return {};
  }
  for (const Tensors side : {inputs, outputs}) {
    for (const at::TensorBase& tensor : side) {
      call.strided |= is_plain(tensor) && !tensor.is_contiguous();
      wants_data = wants_data && is_plain(tensor);
    }
  }

  CallBuffers memory;
  const bool is_in_place = op.operation == Operation::kBroadcast || op.operation == Operation::kAllReduce ||
                           op.operation == Operation::kReduce;
  if (wants_data) {
    memory.buffers = std::vector<WeakTensor>(inputs.begin(), inputs.end());
    if (!is_in_place || inputs.empty()) {
      std::ranges::for_each(outputs, [&](const at::TensorBase& tensor) { memory.buffers.emplace_back(tensor); });
    }
    memory.send_only = is_in_place && op.operation != Operation::kBroadcast ? 0 : inputs.size();
  }
  const auto size = static_cast<int>(call.group.members.size());
  const Side sending{inputs, arguments.input_splits, 0, call.sent, wants_data ? &memory.sent : nullptr};
  const Side receiving{outputs, arguments.output_splits, is_in_place ? 0 : inputs.size(), call.expected,
                       wants_data ? &memory.expected : nullptr};
  sending.pack(route.to, op.packing, size);
  receiving.pack(route.from, op.packing, size);
  return memory;
}

}  // namespace rankwise::failure
