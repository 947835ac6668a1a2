#include "runtime/backend/plan.hpp"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <c10/util/hash.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include "runtime/backend/shm/reduce.hpp"
#include "tensor/aten/dtype.hpp"

namespace rankwise::comm {
namespace {

/// Packed and quantized types have no DType, and travel as their bytes.
Call call_for(Operation operation, const at::Tensor& tensor, std::int64_t count) {
  const std::optional<tensor::DType> dtype = tensor::dtype_of(tensor.scalar_type());
  return {.operation = operation,
          .dtype = dtype.value_or(tensor::DType::kU8),
          .count = dtype ? count : count * static_cast<std::int64_t>(tensor.itemsize())};
}

/// Never zero, which stands for no hash.
std::uint32_t mixed(std::uint32_t hash, std::int64_t value) {
  return static_cast<std::uint32_t>(
             c10::twang_mix64((std::uint64_t{hash} << 32U) ^ static_cast<std::uint64_t>(value))) |
         1U;
}

std::int64_t size_of_piece(const Side& side, int rank) {
  return side.splits.empty() ? side.tensors[rank].numel() : side.splits[rank];
}

std::string dtype_name(const at::Tensor& tensor) { return std::string(c10::getDtypeNames(tensor.scalar_type()).first); }

}  // namespace

void Planner::refuse(const std::string& why) const {
  C10_THROW_ERROR(base::Error, fmt::format("{}: {}", members_.where(tensor::name_of(operation_)), why));
}

void Planner::require_count(size_t got, size_t expected, std::string_view what) const {
  if (got != expected) {
    refuse(fmt::format("expected {}, got {} {}", expected, got, what));
  }
}

int Planner::rank_named(std::int64_t rank, std::string_view role) const {
  if (rank < 0 || rank >= members_.size()) {
    refuse(fmt::format("the {} is {}, and the group's ranks are 0 to {}", role, rank, members_.size() - 1));
  }
  return static_cast<int>(rank);
}

void Planner::require_usable(const at::Tensor& tensor, bool written) const {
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
  if (tensor.storage().nbytes() < needed && !tensor._is_zerotensor()) {
    refuse(fmt::format("a tensor needs {} bytes and its storage has {}; was it freed?", needed,
                       tensor.storage().nbytes()));
  }
  if (tensor.is_quantized() && !contiguous) {
    refuse("a quantized tensor must be contiguous");
  }
  if (written && !contiguous && at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
    refuse("an output's elements share memory, as after expand(); clone() it first");
  }
}

void Planner::set_call(Plan& plan, const at::Tensor& model, std::optional<std::int64_t> root) const {
  for (const Side* side : {&plan.in, &plan.out}) {
    for (const at::Tensor& tensor : side->tensors) {
      require_usable(tensor, side == &plan.out);
      if (tensor.scalar_type() != model.scalar_type()) {
        refuse(fmt::format("all tensors must have one dtype, got {} and {}", dtype_name(model), dtype_name(tensor)));
      }
    }
  }
  plan.call = call_for(operation_, model, model.numel());
  plan.call.root = root ? rank_named(*root, "root") : -1;
}

void Planner::set_sizes(Plan& plan, const Side& pieces, const at::Tensor& own) const {
  const bool rooted = plan.call.root >= 0;
  std::int64_t total = 0;
  std::uint32_t hash = 0;
  bool even = true;
  for (int rank = 0; rank < members_.size(); ++rank) {
    const std::int64_t size = size_of_piece(pieces, rank);
    if (size != own.numel() && (rooted || rank == members_.rank)) {
      refuse(fmt::format("entry {} of the list has {} elements, and this rank's own tensor has {}", rank, size,
                         own.numel()));
    }
    even = even && size == own.numel();
    total += size;
    hash = mixed(hash, size);
  }
  if (!even) {
    plan.call.count = total;
    plan.call.sizes = hash;
  }
}

void Planner::set_reduction(Plan& plan, const c10d::ReduceOp& op) const {
  // In the order of c10d's RedOpType.
  constexpr std::array kReductions{Reduction::kSum, Reduction::kAverage, Reduction::kProduct,
                                   Reduction::kMin, Reduction::kMax,     Reduction::kAnd,
                                   Reduction::kOr,  Reduction::kXor,     Reduction::kPremultipliedSum};
  if (op.op_ >= kReductions.size()) {
    refuse(fmt::format("{} is no reduction", static_cast<int>(op.op_)));
  }
  Call& call = plan.call;
  const at::Tensor& tensor = plan.tensor();
  call.reduction = kReductions.at(op.op_);
  call.arithmetic = tensor::is_floating(call.dtype) && tensor::size_of(call.dtype) == 1 ? tensor::DType::kF32
                                                                                        : tensor::part_of(call.dtype);
  const bool linear = call.reduction == Reduction::kSum || call.reduction == Reduction::kAverage ||
                      call.reduction == Reduction::kPremultipliedSum;
  if (!tensor::dtype_of(tensor.scalar_type()) || !shm::reducible(call.arithmetic, call.reduction) ||
      ((tensor.is_complex() || tensor.is_sparse()) && !linear)) {
    refuse(fmt::format("cannot use ReduceOp.{} with {}{} tensors", tensor::name_of(call.reduction),
                       tensor.is_sparse() ? "sparse " : "", dtype_name(tensor)));
  }
  if (call.reduction == Reduction::kPremultipliedSum) {
    const auto* given = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
    if (given == nullptr) {
      refuse("PREMUL_SUM has no factor");
    }
    plan.factor = given->tensor_factor.defined() ? given->tensor_factor.item<double>() : given->double_factor;
  }
}

Plan Planner::broadcast(const at::Tensor& tensor, std::int64_t root) const {
  Plan plan;
  (root == members_.rank ? plan.in : plan.out).tensors.push_back(tensor);
  set_call(plan, tensor, root);
  return plan;
}

Plan Planner::all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op, std::optional<std::int64_t> root) const {
  Plan plan;
  (root.value_or(members_.rank) == members_.rank ? plan.out : plan.in).tensors.push_back(tensor);
  if (tensor.defined() && tensor.is_sparse() && !root) {
    plan.call = call_for(Operation::kSparseAllReduce, tensor, tensor.numel());
    plan.call.sizes =
        std::accumulate(tensor.sizes().begin(), tensor.sizes().end(), mixed(0, tensor.sparse_dim()), mixed);
  } else {
    set_call(plan, tensor, root);
  }
  set_reduction(plan, op);
  return plan;
}

Plan Planner::all_gather(Side outputs, const at::Tensor& input, std::optional<std::int64_t> root) const {
  Plan plan{.in = {{input}}, .out = std::move(outputs)};
  set_call(plan, input, root);
  if (!plan.out.tensors.empty()) {
    set_sizes(plan, plan.out, input);
  }
  return plan;
}

Plan Planner::scatter(const at::Tensor& output, Side inputs, std::int64_t root) const {
  Plan plan{.in = std::move(inputs), .out = {{output}}};
  set_call(plan, output, root);
  if (!plan.in.tensors.empty()) {
    set_sizes(plan, plan.in, output);
  }
  return plan;
}

Plan Planner::reduce_scatter(const at::Tensor& output, Side inputs, const c10d::ReduceOp& op) const {
  Plan plan{.in = std::move(inputs), .out = {{output}}};
  set_call(plan, output);
  set_sizes(plan, plan.in, output);
  set_reduction(plan, op);
  return plan;
}

Plan Planner::all_to_all(Side outputs, Side inputs) const {
  Plan plan{.in = std::move(inputs), .out = std::move(outputs)};
  set_call(plan, plan.in.tensors.front());
  plan.call.count = 0;  // The engine compares the sizes pair by pair.
  return plan;
}

shm::Letter Planner::letter(const at::Tensor& tensor, std::optional<int> peer, int tag) const {
  require_usable(tensor, operation_ == Operation::kReceive);
  if (tag < 0) {
    refuse(fmt::format("the tag is {}, and must not be negative", tag));
  }
  return {.call = call_for(operation_, tensor, tensor.numel()),
          .peer = peer ? rank_named(*peer, "peer") : shm::kAnySource,
          .tag = tag};
}

Side Planner::list(const std::vector<at::Tensor>& tensors) const {
  require_count(tensors.size(), members_.size(), "tensors in the list; give one for each rank");
  return {{tensors.begin(), tensors.end()}};
}

Side Planner::stack(const at::Tensor& whole, const at::Tensor& piece) const {
  if (whole.numel() != members_.size() * piece.numel()) {
    refuse(
        fmt::format("the whole tensor has {} elements, expected {} x {} = {}; size it as world_size times one rank's",
                    whole.numel(), members_.size(), piece.numel(), members_.size() * piece.numel()));
  }
  return {{whole}, std::vector(members_.size(), piece.numel())};
}

Side Planner::rows(const at::Tensor& whole, const std::vector<std::int64_t>& rows) const {
  if (whole.dim() == 0) {
    refuse("a tensor of no dimensions has no rows to split");
  }
  const std::int64_t count = whole.size(0);
  if (rows.empty() && count % members_.size() != 0) {
    refuse(fmt::format("{} rows do not divide among {} ranks; give the split sizes", count, members_.size()));
  }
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

void Planner::coalesce(Plans& plans) const {
  if (plans.empty()) {
    refuse("the list of tensors is empty");
  }
  if (plans.size() > 1) {
    std::uint32_t hash = 0;
    for (const Plan& plan : plans) {
      hash = mixed(mixed(mixed(hash, plan.call.count), plan.call.sizes), static_cast<std::int64_t>(plan.call.dtype));
    }
    plans.front().call.tensors = static_cast<std::uint32_t>(plans.size());
    plans.front().call.sizes = hash;
  }
}

}  // namespace rankwise::comm
