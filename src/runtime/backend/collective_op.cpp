#include "runtime/backend/collective_op.hpp"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <c10/util/hash.h>
#include <fmt/ranges.h>

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "runtime/backend/shm/reduce.hpp"
#include "tensor/aten/dtype.hpp"

namespace rankwise::runtime {
namespace {

/// Packed and quantized types have no DType, and are sent as bytes.
CallSpec call_for(Operation operation, const at::Tensor& tensor, std::int64_t count) {
  const std::optional<tensor::DType> dtype = tensor::dtype_of(tensor.scalar_type());
  return {.operation = operation,
          .dtype = dtype.value_or(tensor::DType::kU8),
          .count = dtype ? count : count * static_cast<std::int64_t>(tensor.itemsize())};
}

/// Never returns zero, which means "no hash".
std::uint32_t hash_combine(std::uint32_t hash, std::int64_t value) {
  return static_cast<std::uint32_t>(
             c10::twang_mix64((std::uint64_t{hash} << 32U) ^ static_cast<std::uint64_t>(value))) |
         1U;
}

std::int64_t size_of_piece(const OpTensors& side, int rank) {
  return side.splits.empty() ? side.tensors[rank].numel() : side.splits[rank];
}

std::string dtype_name(const at::Tensor& tensor) { return std::string(c10::getDtypeNames(tensor.scalar_type()).first); }

}  // namespace

void OpBuilder::refuse(const std::string& why) const {
  C10_THROW_ERROR(Error, fmt::format("{}: {}", members_.where(name_of(operation_)), why));
}

void OpBuilder::require_count(size_t actual, size_t expected, std::string_view what) const {
  refuse_if(actual != expected, "expected {}, got {} {}", expected, actual, what);
}

int OpBuilder::checked_rank(std::int64_t rank, std::string_view role) const {
  refuse_if(rank < 0 || rank >= members_.size(), "the {} is {}, and the group's ranks are 0 to {}", role, rank,
            members_.size() - 1);
  return static_cast<int>(rank);
}

void OpBuilder::require_usable(const at::Tensor& tensor, bool written) const {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_meta() ||
      !tensor.has_storage()) {
    refuse(fmt::format("expected a dense tensor with data, got {}", tensor.defined() ? tensor.toString() : "none"));
  }
  const bool contiguous = tensor.is_contiguous();
  const auto offset = static_cast<size_t>(tensor.storage_offset());
  const size_t needed =
      contiguous && tensor.numel() > 0
          ? (offset + tensor.numel()) * tensor.itemsize()
          : at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), offset);
  refuse_if(tensor.storage().nbytes() < needed && !tensor._is_zerotensor(),
            "a tensor needs {} bytes and its storage has {}; was it freed?", needed, tensor.storage().nbytes());
  refuse_if(tensor.is_quantized() && !contiguous, "a quantized tensor must be contiguous");
  refuse_if(written && !contiguous && at::has_internal_overlap(tensor) == at::MemOverlap::Yes,
            "an output's elements share memory, as after expand(); clone() it first");
}

void OpBuilder::set_call(CollectiveOp& op, const at::Tensor& like, std::optional<std::int64_t> root) const {
  for (const OpTensors* side : {&op.in, &op.out}) {
    for (const at::Tensor& tensor : side->tensors) {
      require_usable(tensor, side == &op.out);
      if (tensor.scalar_type() != like.scalar_type()) {
        refuse(fmt::format("all tensors must have one dtype, got {} and {}", dtype_name(like), dtype_name(tensor)));
      }
    }
  }
  op.call = call_for(operation_, like, like.numel());
  op.call.root = root ? checked_rank(*root, "root") : -1;
}

void OpBuilder::set_sizes(CollectiveOp& op, const OpTensors& pieces, const at::Tensor& own) const {
  const bool rooted = op.call.root >= 0;
  std::int64_t total = 0;
  std::uint32_t hash = 0;
  bool even = true;
  for (int rank = 0; rank < members_.size(); ++rank) {
    const std::int64_t size = size_of_piece(pieces, rank);
    refuse_if(size != own.numel() && (rooted || rank == members_.rank),
              "entry {} of the list has {} elements, and this rank's own tensor has {}", rank, size, own.numel());
    even = even && size == own.numel();
    total += size;
    hash = hash_combine(hash, size);
  }
  if (!even) {
    op.call.count = total;
    op.call.sizes = hash;
  }
}

void OpBuilder::set_reduction(CollectiveOp& op, const c10d::ReduceOp& reduce_op) const {
  // In the order of c10d's RedOpType.
  constexpr std::array kReductions{Reduction::kSum, Reduction::kAverage, Reduction::kProduct,
                                   Reduction::kMin, Reduction::kMax,     Reduction::kAnd,
                                   Reduction::kOr,  Reduction::kXor,     Reduction::kPremultipliedSum};
  refuse_if(reduce_op.op_ >= kReductions.size(), "{} is no reduction", static_cast<int>(reduce_op.op_));
  CallSpec& call = op.call;
  const at::Tensor& tensor = op.tensor();
  call.reduction = kReductions.at(reduce_op.op_);
  call.arithmetic = tensor::is_floating(call.dtype) && tensor::size_of(call.dtype) == 1 ? tensor::DType::kF32
                                                                                        : tensor::part_of(call.dtype);
  const bool linear = call.reduction == Reduction::kSum || call.reduction == Reduction::kAverage ||
                      call.reduction == Reduction::kPremultipliedSum;
  if (!tensor::dtype_of(tensor.scalar_type()) || !reducible(call.arithmetic, call.reduction) ||
      ((tensor.is_complex() || tensor.is_sparse()) && !linear)) {
    refuse(fmt::format("cannot use ReduceOp.{} with {}{} tensors", name_of(call.reduction),
                       tensor.is_sparse() ? "sparse " : "", dtype_name(tensor)));
  }
  if (call.reduction == Reduction::kPremultipliedSum) {
    const auto* given = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(reduce_op.supplement_.get());
    refuse_if(given == nullptr, "PREMUL_SUM has no factor");
    op.factor = given->tensor_factor.defined() ? given->tensor_factor.item<double>() : given->double_factor;
  }
}

CollectiveOp OpBuilder::broadcast(const at::Tensor& tensor, std::int64_t root) const {
  CollectiveOp op;
  (root == members_.rank ? op.in : op.out).tensors.push_back(tensor);
  set_call(op, tensor, root);
  return op;
}

CollectiveOp OpBuilder::all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& reduce_op,
                                   std::optional<std::int64_t> root) const {
  CollectiveOp op;
  (root.value_or(members_.rank) == members_.rank ? op.out : op.in).tensors.push_back(tensor);
  if (tensor.defined() && tensor.is_sparse() && !root) {
    op.call = call_for(Operation::kSparseAllReduce, tensor, tensor.numel());
    op.call.sizes = std::accumulate(tensor.sizes().begin(), tensor.sizes().end(), hash_combine(0, tensor.sparse_dim()),
                                    hash_combine);
  } else {
    set_call(op, tensor, root);
  }
  set_reduction(op, reduce_op);
  return op;
}

CollectiveOp OpBuilder::all_gather(OpTensors outputs, const at::Tensor& input, std::optional<std::int64_t> root) const {
  CollectiveOp op{.in = {{input}}, .out = std::move(outputs)};
  set_call(op, input, root);
  if (!op.out.tensors.empty()) {
    set_sizes(op, op.out, input);
  }
  return op;
}

CollectiveOp OpBuilder::scatter(const at::Tensor& output, OpTensors inputs, std::int64_t root) const {
  CollectiveOp op{.in = std::move(inputs), .out = {{output}}};
  set_call(op, output, root);
  if (!op.in.tensors.empty()) {
    set_sizes(op, op.in, output);
  }
  return op;
}

CollectiveOp OpBuilder::reduce_scatter(const at::Tensor& output, OpTensors inputs,
                                       const c10d::ReduceOp& reduce_op) const {
  CollectiveOp op{.in = std::move(inputs), .out = {{output}}};
  set_call(op, output);
  set_sizes(op, op.in, output);
  set_reduction(op, reduce_op);
  return op;
}

CollectiveOp OpBuilder::all_to_all(OpTensors outputs, OpTensors inputs) const {
  CollectiveOp op{.in = std::move(inputs), .out = std::move(outputs)};
  set_call(op, op.in.tensors.front());
  op.call.count = 0;  // The engine compares the sizes pair by pair.
  return op;
}

TransferRequest OpBuilder::transfer_request(const at::Tensor& tensor, std::optional<int> peer, int tag) const {
  require_usable(tensor, operation_ == Operation::kReceive);
  refuse_if(tag < 0, "the tag is {}, and must not be negative", tag);
  return {.call = call_for(operation_, tensor, tensor.numel()),
          .peer = peer ? checked_rank(*peer, "peer") : kAnySource,
          .tag = tag};
}

OpTensors OpBuilder::list(const std::vector<at::Tensor>& tensors) const {
  require_count(tensors.size(), members_.size(), "tensors in the list; give one for each rank");
  return {{tensors.begin(), tensors.end()}};
}

OpTensors OpBuilder::stack(const at::Tensor& whole, const at::Tensor& piece) const {
  refuse_if(whole.numel() != members_.size() * piece.numel(),
            "the whole tensor has {} elements, expected {} x {} = {}; size it as world_size times one rank's",
            whole.numel(), members_.size(), piece.numel(), members_.size() * piece.numel());
  return {{whole}, std::vector(members_.size(), piece.numel())};
}

OpTensors OpBuilder::rows(const at::Tensor& whole, const std::vector<std::int64_t>& rows) const {
  refuse_if(whole.dim() == 0, "a tensor of no dimensions has no rows to split");
  const std::int64_t count = whole.size(0);
  refuse_if(rows.empty() && count % members_.size() != 0, "{} rows do not divide among {} ranks; give the split sizes",
            count, members_.size());
  std::vector<std::int64_t> splits = rows.empty() ? std::vector(members_.size(), count / members_.size()) : rows;
  require_count(splits.size(), members_.size(), "split sizes; give one for each rank");
  if (std::ranges::any_of(splits, [&](std::int64_t size) { return size < 0 || size > count; }) ||
      std::accumulate(splits.begin(), splits.end(), std::int64_t{0}) != count) {
    refuse(fmt::format("the split sizes {} must be counts that add up to the tensor's {} rows", splits, count));
  }
  for (std::int64_t& size : splits) {
    size *= count == 0 ? 0 : whole.numel() / count;
  }
  return {{whole}, std::move(splits)};
}

void OpBuilder::coalesce(CollectiveOps& ops) const {
  refuse_if(ops.empty(), "the list of tensors is empty");
  if (ops.size() > 1) {
    std::uint32_t hash = 0;
    for (const CollectiveOp& op : ops) {
      hash = hash_combine(hash_combine(hash_combine(hash, op.call.count), op.call.sizes),
                          static_cast<std::int64_t>(op.call.dtype));
    }
    ops.front().call.tensors = static_cast<std::uint32_t>(ops.size());
    ops.front().call.sizes = hash;
  }
}

}  // namespace rankwise::runtime
