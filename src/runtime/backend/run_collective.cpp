#include "runtime/backend/perform.hpp"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>

#include <algorithm>
#include <functional>

#include "runtime/backend/fold.hpp"
#include "runtime/backend/staging.hpp"
#include "tensor/aten/dtype.hpp"

namespace rankwise::comm {
namespace {

using Use = Staged::Use;
using FewPieces = c10::SmallVector<Bytes, 8>;
using StagedSide = c10::SmallVector<Staged, 1>;

/// 8-bit floats are reduced as float32, so that PyTorch's own conversion does the one rounding.
at::ScalarType carried_as(const Call& call, const at::Tensor& tensor) {
  const bool widens =
      call.reduction != Reduction::kNone && tensor::size_of(call.arithmetic) > tensor::size_of(call.dtype);
  return widens ? tensor::scalar_type_of(call.arithmetic) : tensor.scalar_type();
}

StagedSide stage(const Side& side, Use use, const Call& call, c10::Device device) {
  StagedSide staged;
  for (const at::Tensor& tensor : side.tensors) {
    staged.emplace_back(tensor, use, device, carried_as(call, tensor));
  }
  return staged;
}

FewPieces pieces_of(const Side& side, const StagedSide& staged) {
  FewPieces pieces;
  if (side.splits.empty()) {
    std::ranges::transform(staged, std::back_inserter(pieces), &Staged::bytes);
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

/// Whether writing the outputs could spoil an input. A rank's own piece may be in place, as FSDP has it.
bool spoils(const FewPieces& outputs, const FewPieces& inputs, int rank) {
  const auto own = [&](const FewPieces& pieces) { return &pieces[pieces.size() == 1 ? 0 : rank]; };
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

/// One piece for each rank, of which only the root's is there.
FewPieces only_for_root(const FewPieces& pieces, int root, int size) {
  FewPieces all(size);
  if (!pieces.empty()) {
    all[root] = pieces.front();
  }
  return all;
}

void move_pieces(const Plan& plan, Engine& engine, const Request& request) {
  const Call& call = plan.call;
  const int size = engine.members().size();
  StagedSide inputs = stage(plan.in, Use::kRead, call, engine.device());
  const StagedSide outputs = stage(plan.out, Use::kWrite, call, engine.device());
  FewPieces in = pieces_of(plan.in, inputs);
  FewPieces out = pieces_of(plan.out, outputs);
  if (spoils(out, in, engine.members().rank)) {
    std::ranges::for_each(inputs, [&](Staged& input) { input.detach(engine.device()); });
    in = pieces_of(plan.in, inputs);
  }
  switch (call.operation) {
    case Operation::kBroadcast:
      engine.share(request, in.empty() ? Bytes() : in.front(), only_for_root(out, call.root, size));
      break;
    case Operation::kAllGather:
    case Operation::kGather:
      out.resize(size);
      engine.share(request, in.front(), out);
      break;
    case Operation::kScatter:
      in.resize(size);
      engine.deal(request, in, only_for_root(out, call.root, size));
      break;
    case Operation::kReduceScatter:
      engine.reduce_scatter(request, in, out.front());
      break;
    default:
      engine.deal(request, in, out);
  }
  std::ranges::for_each(outputs, &Staged::write_back);
}

void reduce_in_place(const Plan& plan, Engine& engine, const Request& request) {
  const at::Tensor& tensor = plan.tensor();
  const bool wanted = !plan.out.tensors.empty();
  const Staged staged(tensor, wanted ? Use::kReadWrite : Use::kRead, engine.device(), carried_as(plan.call, tensor));
  engine.all_reduce(request, staged.bytes());
  if (wanted) {
    staged.write_back();
  }
}

/// Every rank gathers all entries, and sums them by the tree.
void reduce_sparse(const Plan& plan, Engine& engine, const Request& request) {
  const Unobserved unobserved;
  const at::Tensor& tensor = plan.tensor();
  const at::Tensor own = tensor.coalesce().to(engine.device());
  const int size = engine.members().size();
  // Dimension `axis` counts the entries.
  const auto gather = [&](const at::Tensor& mine, size_t axis, std::span<const std::int64_t> entries) {
    std::vector<at::Tensor> all;
    FewPieces pieces;
    std::vector<std::int64_t> shape = mine.sizes().vec();
    for (const std::int64_t count : entries) {
      shape[axis] = count;
      pieces.push_back(bytes_of(all.emplace_back(at::empty(shape, mine.options()))));
    }
    engine.share(request, bytes_of(mine), pieces);
    return all;
  };
  const auto gather_numbers = [&]<typename T>(T number) {
    const auto options = at::TensorOptions(engine.device()).dtype<T>();
    std::vector<T> numbers;
    for (const at::Tensor& each : gather(at::full({1}, number, options), 0, std::vector<std::int64_t>(size, 1))) {
      numbers.push_back(each.template item<T>());
    }
    return numbers;
  };
  const std::vector<std::int64_t> entries = gather_numbers(own._nnz());
  const std::vector<double> factors =
      plan.call.reduction == Reduction::kPremultipliedSum ? gather_numbers(plan.factor) : std::vector<double>();
  const std::vector<at::Tensor> indices = gather(own._indices().contiguous(), 1, entries);
  std::vector<at::Tensor> leaves = gather(own._values().contiguous(), 0, entries);
  for (int rank = 0; rank < size; ++rank) {
    leaves[rank] = at::_sparse_coo_tensor_unsafe(indices[rank], leaves[rank], own.sizes(), own.options(), true);
  }
  tensor.copy_(fold(leaves, plan.call.reduction, factors));
}

}  // namespace

void perform(const Plan& plan, Engine& engine, Timeout timeout) {
  const Request request{plan.call, timeout, plan.factor};
  switch (plan.call.operation) {
    case Operation::kBarrier:
      return engine.barrier(request);
    case Operation::kReduce:
    case Operation::kAllReduce:
      return reduce_in_place(plan, engine, request);
    case Operation::kSparseAllReduce:
      return reduce_sparse(plan, engine, request);
    default:
      return move_pieces(plan, engine, request);
  }
}

}  // namespace rankwise::comm
