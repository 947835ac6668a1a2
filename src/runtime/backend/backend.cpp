#include "runtime/backend/backend.hpp"

namespace rankwise::runtime {
namespace {

using c10d::OpType;

/// A rank that is exiting, perhaps with an exception, must not wait for the whole timeout.
constexpr std::chrono::seconds kLeaveGrace{2};

template <typename Make>
CollectiveOps coalesced(const OpBuilder& builder, size_t outputs, size_t inputs, const Make& make) {
  builder.require_count(outputs, inputs, "outputs; give one for each input");
  CollectiveOps ops;
  for (size_t i = 0; i < inputs; ++i) {
    ops.push_back(make(i));
  }
  builder.coalesce(ops);
  return ops;
}

}  // namespace

Backend::Backend(std::shared_ptr<Engine> engine, Timeout timeout)
    : c10d::Backend(engine->members().rank, engine->members().size()),
      scheduler_(std::make_shared<Scheduler>(std::move(engine), timeout)) {}

Backend::~Backend() {
  leave();
  if (scheduler_->is_inherited()) {
    // The threads and the segment belong to the parent process, so a forked child must not run their destructors.
    [[maybe_unused]] const auto* leaked = new (std::nothrow) std::shared_ptr(scheduler_);
  }
}

void Backend::leave() { scheduler_->close(kLeaveGrace); }

c10::intrusive_ptr<Backend::Options> Backend::getBackendOptions() {
  return c10::make_intrusive<Options>(getBackendName(), timeout());
}

WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  return start(CollectiveOp(), OpType::BARRIER, options);
}

// The ordinary barrier already names the ranks that are missing.
void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) {
  barrier(options)->wait();
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const OpBuilder builder = builder_for(Operation::kBroadcast);
  return start(builder.broadcast(builder.only(tensors), options.rootRank), OpType::BROADCAST, options);
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const OpBuilder builder = builder_for(Operation::kReduce);
  return start(builder.all_reduce(builder.only(tensors), options.reduceOp, options.rootRank), OpType::REDUCE, options);
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const OpBuilder builder = builder_for(Operation::kAllReduce);
  return start(builder.all_reduce(builder.only(tensors), options.reduceOp), OpType::ALLREDUCE, options);
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return allreduce(tensors, options);
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) {
  const OpBuilder builder = builder_for(Operation::kAllReduce);
  const auto one = [&](size_t i) { return builder.all_reduce(tensors[i], options.reduceOp); };
  return start(coalesced(builder, tensors.size(), tensors.size(), one), OpType::ALLREDUCE_COALESCED, options);
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  const OpBuilder builder = builder_for(Operation::kAllGather);
  return start(builder.all_gather(builder.list(builder.only(outputs)), builder.only(inputs)), OpType::ALLGATHER,
               options);
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) {
  const OpBuilder builder = builder_for(Operation::kAllGather);
  return start(builder.all_gather(builder.stack(output, input), input), OpType::_ALLGATHER_BASE, options);
}

// As on Gloo, `outputs[r][i]` takes input i of rank r.
WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  const OpBuilder builder = builder_for(Operation::kAllGather);
  const auto one = [&](size_t i) {
    Tensors column;
    for (const Tensors& row : outputs) {
      builder.require_count(row.size(), inputs.size(), "outputs for a rank; give one for each input");
      column.push_back(row[i]);
    }
    return builder.all_gather(builder.list(column), inputs[i]);
  };
  return start(coalesced(builder, inputs.size(), inputs.size(), one), OpType::ALLGATHER_COALESCED, options);
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& options) {
  const OpBuilder builder = builder_for(Operation::kAllGather);
  const auto one = [&](size_t i) { return builder.all_gather(builder.stack(outputs[i], inputs[i]), inputs[i]); };
  return start(coalesced(builder, outputs.size(), inputs.size(), one), OpType::COALESCED, options);
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  const OpBuilder builder = builder_for(Operation::kGather);
  OpTensors pieces = options.rootRank == rank_ ? builder.list(builder.only(outputs)) : OpTensors();
  return start(builder.all_gather(std::move(pieces), builder.only(inputs), options.rootRank), OpType::GATHER, options);
}

#ifdef RANKWISE_C10D_GATHERS_INTO_TENSOR
WorkPtr Backend::gather_into_tensor(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options) {
  const OpBuilder builder = builder_for(Operation::kGather);
  OpTensors pieces = options.rootRank == rank_ ? builder.stack(output, input) : OpTensors();
  return start(builder.all_gather(std::move(pieces), input, options.rootRank), OpType::GATHER, options);
}
#endif

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) {
  const OpBuilder builder = builder_for(Operation::kScatter);
  OpTensors pieces = options.rootRank == rank_ ? builder.list(builder.only(inputs)) : OpTensors();
  return start(builder.scatter(builder.only(outputs), std::move(pieces), options.rootRank), OpType::SCATTER, options);
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs, const c10d::ReduceScatterOptions& options) {
  const OpBuilder builder = builder_for(Operation::kReduceScatter);
  const auto one = [&](size_t i) {
    return builder.reduce_scatter(outputs[i], builder.list(inputs[i]), options.reduceOp);
  };
  return start(coalesced(builder, outputs.size(), inputs.size(), one), OpType::REDUCE_SCATTER, options);
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& options) {
  const OpBuilder builder = builder_for(Operation::kReduceScatter);
  return start(builder.reduce_scatter(output, builder.stack(input, output), options.reduceOp),
               OpType::_REDUCE_SCATTER_BASE, options);
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& options) {
  const OpBuilder builder = builder_for(Operation::kReduceScatter);
  const auto one = [&](size_t i) {
    return builder.reduce_scatter(outputs[i], builder.stack(inputs[i], outputs[i]), options.reduceOp);
  };
  return start(coalesced(builder, outputs.size(), inputs.size(), one), OpType::COALESCED, options);
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  const OpBuilder builder = builder_for(Operation::kAllToAll);
  return start(builder.all_to_all(builder.list(outputs), builder.list(inputs)), OpType::ALLTOALL, options);
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input, Sizes& output_rows, Sizes& input_rows,
                               const c10d::AllToAllOptions& options) {
  const OpBuilder builder = builder_for(Operation::kAllToAll);
  return start(builder.all_to_all(builder.rows(output, output_rows), builder.rows(input, input_rows)),
               OpType::ALLTOALL_BASE, options);
}

WorkPtr Backend::transfer(OpType type, const Tensors& tensors, std::optional<int> peer, int tag) {
  const OpBuilder builder = builder_for(type == OpType::SEND ? Operation::kSend : Operation::kReceive);
  const at::Tensor& tensor = builder.only(tensors);
  return scheduler_->transfer(builder.transfer_request(tensor, peer, tag), tensor, type);
}

WorkPtr Backend::send(Tensors& tensors, int peer, int tag) { return transfer(OpType::SEND, tensors, peer, tag); }
WorkPtr Backend::recv(Tensors& tensors, int peer, int tag) { return transfer(OpType::RECV, tensors, peer, tag); }
WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) { return transfer(OpType::RECVANYSOURCE, tensors, {}, tag); }

}  // namespace rankwise::runtime
