#include "runtime/backend/backend.hpp"

namespace rankwise::comm {
namespace {

using c10d::OpType;

/// A rank that is on its way out, perhaps with an exception, must not sit out the whole timeout.
constexpr std::chrono::seconds kPartingGrace{2};

template <typename Make>
Plans coalesced(const Planner& planner, size_t outputs, size_t inputs, const Make& make) {
  planner.require_count(outputs, inputs, "outputs; give one for each input");
  Plans plans;
  for (size_t i = 0; i < inputs; ++i) {
    plans.push_back(make(i));
  }
  planner.coalesce(plans);
  return plans;
}

}  // namespace

Backend::Backend(std::shared_ptr<Engine> engine, Timeout timeout)
    : c10d::Backend(engine->members().rank, engine->members().size()),
      scheduler_(std::make_shared<Scheduler>(std::move(engine), timeout)) {}

Backend::~Backend() {
  leave();
  if (scheduler_->is_inherited()) {
    // Its threads and its segment are the parent's, so there is nothing here that could be ended.
    [[maybe_unused]] const auto* leaked = new (std::nothrow) std::shared_ptr(scheduler_);
  }
}

void Backend::leave() { scheduler_->close(kPartingGrace); }

c10::intrusive_ptr<Backend::Options> Backend::getBackendOptions() {
  return c10::make_intrusive<Options>(getBackendName(), timeout());
}

WorkPtr Backend::barrier(const c10d::BarrierOptions& options) { return start(Plan(), OpType::BARRIER, options); }

// Every barrier here names the ranks that are missing.
void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) {
  barrier(options)->wait();
}

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  const Planner plan = planner(Operation::kBroadcast);
  return start(plan.broadcast(plan.only(tensors), options.rootRank), OpType::BROADCAST, options);
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  const Planner plan = planner(Operation::kReduce);
  return start(plan.all_reduce(plan.only(tensors), options.reduceOp, options.rootRank), OpType::REDUCE, options);
}

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const Planner plan = planner(Operation::kAllReduce);
  return start(plan.all_reduce(plan.only(tensors), options.reduceOp), OpType::ALLREDUCE, options);
}

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return allreduce(tensors, options);
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) {
  const Planner plan = planner(Operation::kAllReduce);
  const auto one = [&](size_t i) { return plan.all_reduce(tensors[i], options.reduceOp); };
  return start(coalesced(plan, tensors.size(), tensors.size(), one), OpType::ALLREDUCE_COALESCED, options);
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  const Planner plan = planner(Operation::kAllGather);
  return start(plan.all_gather(plan.list(plan.only(outputs)), plan.only(inputs)), OpType::ALLGATHER, options);
}

WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) {
  const Planner plan = planner(Operation::kAllGather);
  return start(plan.all_gather(plan.stack(output, input), input), OpType::_ALLGATHER_BASE, options);
}

// As on Gloo, `outputs[r][i]` takes input i of rank r.
WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  const Planner plan = planner(Operation::kAllGather);
  const auto one = [&](size_t i) {
    Tensors column;
    for (const Tensors& row : outputs) {
      plan.require_count(row.size(), inputs.size(), "outputs for a rank; give one for each input");
      column.push_back(row[i]);
    }
    return plan.all_gather(plan.list(column), inputs[i]);
  };
  return start(coalesced(plan, inputs.size(), inputs.size(), one), OpType::ALLGATHER_COALESCED, options);
}

WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::AllgatherOptions& options) {
  const Planner plan = planner(Operation::kAllGather);
  const auto one = [&](size_t i) { return plan.all_gather(plan.stack(outputs[i], inputs[i]), inputs[i]); };
  return start(coalesced(plan, outputs.size(), inputs.size(), one), OpType::COALESCED, options);
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  const Planner plan = planner(Operation::kGather);
  Side pieces = options.rootRank == rank_ ? plan.list(plan.only(outputs)) : Side();
  return start(plan.all_gather(std::move(pieces), plan.only(inputs), options.rootRank), OpType::GATHER, options);
}

#ifdef RANKWISE_C10D_GATHERS_INTO_TENSOR
WorkPtr Backend::gather_into_tensor(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options) {
  const Planner plan = planner(Operation::kGather);
  Side pieces = options.rootRank == rank_ ? plan.stack(output, input) : Side();
  return start(plan.all_gather(std::move(pieces), input, options.rootRank), OpType::GATHER, options);
}
#endif

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) {
  const Planner plan = planner(Operation::kScatter);
  Side pieces = options.rootRank == rank_ ? plan.list(plan.only(inputs)) : Side();
  return start(plan.scatter(plan.only(outputs), std::move(pieces), options.rootRank), OpType::SCATTER, options);
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs, const c10d::ReduceScatterOptions& options) {
  const Planner plan = planner(Operation::kReduceScatter);
  const auto one = [&](size_t i) { return plan.reduce_scatter(outputs[i], plan.list(inputs[i]), options.reduceOp); };
  return start(coalesced(plan, outputs.size(), inputs.size(), one), OpType::REDUCE_SCATTER, options);
}

WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                      const c10d::ReduceScatterOptions& options) {
  const Planner plan = planner(Operation::kReduceScatter);
  return start(plan.reduce_scatter(output, plan.stack(input, output), options.reduceOp), OpType::_REDUCE_SCATTER_BASE,
               options);
}

WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& options) {
  const Planner plan = planner(Operation::kReduceScatter);
  const auto one = [&](size_t i) {
    return plan.reduce_scatter(outputs[i], plan.stack(inputs[i], outputs[i]), options.reduceOp);
  };
  return start(coalesced(plan, outputs.size(), inputs.size(), one), OpType::COALESCED, options);
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  const Planner plan = planner(Operation::kAllToAll);
  return start(plan.all_to_all(plan.list(outputs), plan.list(inputs)), OpType::ALLTOALL, options);
}

WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input, Sizes& output_rows, Sizes& input_rows,
                               const c10d::AllToAllOptions& options) {
  const Planner plan = planner(Operation::kAllToAll);
  return start(plan.all_to_all(plan.rows(output, output_rows), plan.rows(input, input_rows)), OpType::ALLTOALL_BASE,
               options);
}

WorkPtr Backend::send(Tensors& tensors, int peer, int tag) {
  const Planner plan = planner(Operation::kSend);
  const at::Tensor& tensor = plan.only(tensors);
  return scheduler_->transfer(plan.letter(tensor, peer, tag), tensor, OpType::SEND);
}

WorkPtr Backend::recv(Tensors& tensors, int peer, int tag) {
  const Planner plan = planner(Operation::kReceive);
  const at::Tensor& tensor = plan.only(tensors);
  return scheduler_->transfer(plan.letter(tensor, peer, tag), tensor, OpType::RECV);
}

WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  const Planner plan = planner(Operation::kReceive);
  const at::Tensor& tensor = plan.only(tensors);
  return scheduler_->transfer(plan.letter(tensor, std::nullopt, tag), tensor, OpType::RECVANYSOURCE);
}

}  // namespace rankwise::comm
