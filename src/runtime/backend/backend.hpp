#pragma once

#include "runtime/backend/blocking_collectives.hpp"
#include "runtime/backend/scheduler.hpp"

namespace rankwise::runtime {

/// Implements c10d::Backend on an Engine. Where c10d has two names for a call, the newer forwards to the one here.
class Backend : public c10d::Backend {
 public:
  using TensorLists = std::vector<Tensors>;

  Backend(std::shared_ptr<Engine> engine, Timeout timeout);
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  ~Backend() override;

  /// Leaves the group, as the destructor does. Calls that nobody has waited for get two seconds to end.
  void leave();

  [[nodiscard]] const Members& members() const { return scheduler_->engine().members(); }
  [[nodiscard]] Timeout timeout() const { return scheduler_->timeout(); }

  const std::string getBackendName() const override { return "rankwise"; }
  c10::intrusive_ptr<Options> getBackendOptions() override;
  void setTimeout(Timeout timeout) override { scheduler_->set_timeout(timeout); }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return scheduler_->calls(); }
  void shutdown() override { scheduler_->close(timeout()); }
  void abort() override { scheduler_->close(Timeout::zero()); }

  bool supportsCoalescing() const override { return scheduler_->engine().needs_batches(); }
  void startCoalescing() override { scheduler_->begin_batch(); }
  WorkPtr endCoalescing() override { return scheduler_->end_batch(); }

  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override;

  WorkPtr allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;

  WorkPtr gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
#ifdef RANKWISE_C10D_GATHERS_INTO_TENSOR
  WorkPtr gather_into_tensor(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options) override;
#endif
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) override;

  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs, const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, Sizes& output_rows, Sizes& input_rows,
                        const c10d::AllToAllOptions& options) override;

  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

 private:
  [[nodiscard]] OpBuilder builder_for(Operation operation) const { return {members(), operation}; }

  WorkPtr transfer(c10d::OpType type, const Tensors& tensors, std::optional<int> peer, int tag);

  template <typename CallOptions>
  WorkPtr start(CollectiveOps&& ops, c10d::OpType type, const CallOptions& options) {
    return scheduler_->collective(ops, type, options.timeout, options.asyncOp);
  }

  template <typename CallOptions>
  WorkPtr start(CollectiveOp&& op, c10d::OpType type, const CallOptions& options) {
    return scheduler_->collective({&op, 1}, type, options.timeout, options.asyncOp);
  }

  std::shared_ptr<Scheduler> scheduler_;
};

}  // namespace rankwise::runtime
