#pragma once

#include <functional>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "runtime/backend/scheduler.hpp"

namespace rankwise::comm {

/// c10d's interface on an Engine. Of two names for one call it overrides the older, to which the newer forwards.
class Backend : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;
  using Sizes = std::vector<std::int64_t>;

  Backend(std::shared_ptr<Engine> engine, Timeout timeout);
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  ~Backend() override;

  /// What the destructor does: calls that nobody has waited for get a moment to end.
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
  [[nodiscard]] Planner planner(Operation operation) const { return {members(), operation}; }

  template <typename CallOptions>
  WorkPtr start(Plans&& plans, c10d::OpType type, const CallOptions& options) {
    return scheduler_->collective(plans, type, options.timeout, options.asyncOp);
  }

  template <typename CallOptions>
  WorkPtr start(Plan&& plan, c10d::OpType type, const CallOptions& options) {
    return scheduler_->collective({&plan, 1}, type, options.timeout, options.asyncOp);
  }

  std::shared_ptr<Scheduler> scheduler_;
};

}  // namespace rankwise::comm
