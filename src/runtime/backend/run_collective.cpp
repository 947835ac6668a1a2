#include <ATen/core/functional.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include "runtime/backend/collective_op.hpp"
#include "runtime/backend/staging.hpp"
#include "runtime/backend/tensor_reduce.hpp"
#include "tensor/aten/dtype.hpp"

namespace rankwise::runtime {
namespace {

using Use = StagedTensor::Use;
using PieceList = c10::SmallVector<Bytes, 8>;
using StagedTensors = c10::SmallVector<StagedTensor, 1>;

/// 8-bit floats are reduced as float32, so that PyTorch's own conversion does the one rounding.
at::ScalarType staged_dtype(const CallSpec& call, const at::Tensor& tensor) {
  const bool widens =
      call.reduction != Reduction::kNone && tensor::size_of(call.arithmetic) > tensor::size_of(call.dtype);
  return widens ? tensor::scalar_type_of(call.arithmetic) : tensor.scalar_type();
}

StagedTensors stage(const OpTensors& side, Use use, const CallSpec& call, c10::Device device) {
  StagedTensors staged;
  for (const at::Tensor& tensor : side.tensors) {
    staged.emplace_back(tensor, use, device, staged_dtype(call, tensor));
  }
  return staged;
}

PieceList pieces_of(const OpTensors& side, const StagedTensors& staged) {
  PieceList pieces;
  if (side.splits.empty()) {
    std::ranges::transform(staged, std::back_inserter(pieces), &StagedTensor::bytes);
    return pieces;
  }
  Bytes rest = staged.front().bytes();
  const size_t width = rest.empty() ? 0 : rest.size() / side.tensors.front().numel();
  for (const std::int64_t size : side.splits) {
    pieces.push_back(rest.first(size * width));
    rest = rest.subspan(size * width);
  }
  return pieces;
}

bool overlap(Bytes one, Bytes other) {
  const std::less<> before;
  return !one.empty() && !other.empty() && before(one.data(), other.data() + other.size()) &&
         before(other.data(), one.data() + one.size());
}

/// Whether an output overlaps an input. A rank's own piece may be exactly in place, as in FSDP.
bool overwrites_input(const PieceList& outputs, const PieceList& inputs, int rank) {
  const auto own = [&](const PieceList& pieces) { return &pieces[pieces.size() == 1 ? 0 : rank]; };
  for (const Bytes& input : inputs) {
    for (const Bytes& output : outputs) {
      if (overlap(input, output) &&
          (&input != own(inputs) || &output != own(outputs) || input.data() != output.data())) {
        return true;
      }
    }
  }
  return false;
}

PieceList only_for_root(const PieceList& pieces, int root, int size) {
  PieceList all(size);
  if (!pieces.empty()) {
    all[root] = pieces.front();
  }
  return all;
}

void move_pieces(const CollectiveOp& op, Engine& engine, const Request& request) {
  const CallSpec& call = op.call;
  const int size = engine.members().size();
  StagedTensors inputs = stage(op.in, Use::kRead, call, engine.device());
  const StagedTensors outputs = stage(op.out, Use::kWrite, call, engine.device());
  PieceList in = pieces_of(op.in, inputs);
  PieceList out = pieces_of(op.out, outputs);
  if (overwrites_input(out, in, engine.members().rank)) {
    std::ranges::for_each(inputs, [&](StagedTensor& input) { input.detach(engine.device()); });
    in = pieces_of(op.in, inputs);
  }
  switch (call.operation) {
    case Operation::kBroadcast:
      engine.all_gather(request, in.empty() ? Bytes() : in.front(), only_for_root(out, call.root, size));
      break;
    case Operation::kAllGather:
    case Operation::kGather:
      out.resize(size);
      engine.all_gather(request, in.front(), out);
      break;
    case Operation::kScatter:
      in.resize(size);
      engine.all_to_all(request, in, only_for_root(out, call.root, size));
      break;
    case Operation::kReduceScatter:
      engine.reduce_scatter(request, in, out.front());
      break;
    default:
      engine.all_to_all(request, in, out);
  }
  std::ranges::for_each(outputs, &StagedTensor::write_back);
}

void reduce_in_place(const CollectiveOp& op, Engine& engine, const Request& request) {
  const at::Tensor& tensor = op.tensor();
  const bool wanted = !op.out.tensors.empty();
  const StagedTensor staged(tensor, wanted ? Use::kReadWrite : Use::kRead, engine.device(),
                            staged_dtype(op.call, tensor));
  engine.all_reduce(request, staged.bytes());
  if (wanted) {
    staged.write_back();
  }
}

/// Every rank gathers all entries, and sums them by the tree.
void reduce_sparse(const CollectiveOp& op, Engine& engine, const Request& request) {
  const PlainDispatchGuard plain_dispatch;
  const at::Tensor& tensor = op.tensor();
  const at::Tensor own = tensor.coalesce().to(engine.device());
  const int size = engine.members().size();
  // Dimension `axis` counts the entries.
  const auto gather = [&](const at::Tensor& local, size_t axis, std::span<const std::int64_t> entries) {
    std::vector<at::Tensor> all;
    PieceList pieces;
    std::vector<std::int64_t> shape = local.sizes().vec();
    for (const std::int64_t count : entries) {
      shape[axis] = count;
      pieces.push_back(bytes_of(all.emplace_back(at::empty(shape, local.options()))));
    }
    engine.all_gather(request, bytes_of(local), pieces);
    return all;
  };
  const auto gather_numbers = [&]<typename T>(T number) {
    const auto options = at::TensorOptions(engine.device()).dtype<T>();
    const auto all = gather(at::full({1}, number, options), 0, std::vector<std::int64_t>(size, 1));
    return c10::fmap(all, [](const at::Tensor& each) { return each.item<T>(); });
  };
  const std::vector<std::int64_t> entries = gather_numbers(own._nnz());
  const std::vector<double> factors =
      op.call.reduction == Reduction::kPremultipliedSum ? gather_numbers(op.factor) : std::vector<double>();
  const std::vector<at::Tensor> indices = gather(own._indices().contiguous(), 1, entries);
  std::vector<at::Tensor> leaves = gather(own._values().contiguous(), 0, entries);
  for (int rank = 0; rank < size; ++rank) {
    leaves[rank] = at::_sparse_coo_tensor_unsafe(indices[rank], leaves[rank], own.sizes(), own.options(), true);
  }
  tensor.copy_(reduce_tensors(leaves, op.call.reduction, factors));
}

}  // namespace

void run_collective(const CollectiveOp& op, Engine& engine, Timeout timeout) {
  const Request request{op.call, timeout, op.factor};
  switch (op.call.operation) {
    case Operation::kBarrier:
      return engine.barrier(request);
    case Operation::kReduce:
    case Operation::kAllReduce:
      return reduce_in_place(op, engine, request);
    case Operation::kSparseAllReduce:
      return reduce_sparse(op, engine, request);
    default:
      return move_pieces(op, engine, request);
  }
}

}  // namespace rankwise::runtime
