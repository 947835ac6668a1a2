#include "runtime/backend/engine.hpp"
#include "runtime/backend/shm/group.hpp"
#include "runtime/backend/shm/segment_exchange.hpp"

namespace rankwise::runtime {
namespace {

class PendingShmTransfer final : public PendingOp {
 public:
  PendingShmTransfer(const std::shared_ptr<ShmGroup>& group, TransferPtr transfer)
      : group_(group), transfer_(std::move(transfer)) {}

  void finish(std::optional<Timeout> timeout) override {
    if (const auto group = group_.lock()) {
      group->p2p.finish(transfer_, timeout);
    }
  }

  void expedite() override {
    if (const auto group = group_.lock()) {
      group->p2p.expedite(transfer_);
    }
  }

 private:
  std::weak_ptr<ShmGroup> group_;
  TransferPtr transfer_;
};

class ShmEngine final : public Engine {
 public:
  explicit ShmEngine(std::shared_ptr<ShmGroup> group) : group_(std::move(group)) {}

  [[nodiscard]] const Members& members() const override { return group_->liveness.members(); }

  void barrier(const Request& request) override { group_->collectives.barrier(request); }

  void all_gather(const Request& request, Bytes own, std::span<const Bytes> from) override {
    group_->collectives.all_gather(request, own, from);
  }

  void all_to_all(const Request& request, std::span<const Bytes> to, std::span<const Bytes> from) override {
    group_->collectives.all_to_all(request, to, from);
  }

  void all_reduce(const Request& request, Bytes data) override { group_->collectives.all_reduce(request, data); }

  void reduce_scatter(const Request& request, std::span<const Bytes> pieces, Bytes output) override {
    group_->collectives.reduce_scatter(request, pieces, output);
  }

  std::shared_ptr<PendingOp> post(const TransferRequest& request, Completion completion) override {
    return std::make_shared<PendingShmTransfer>(group_, group_->p2p.post(request, std::move(completion)));
  }

  [[nodiscard]] std::optional<int> awaited() const override { return group_->liveness.waiting_for(); }

  void close(Timeout grace) override {
    group_->p2p.drain(grace);
    group_->close();
  }

 private:
  std::shared_ptr<ShmGroup> group_;
};

}  // namespace

std::shared_ptr<Engine> make_shm_engine(std::string_view name, Members members, Timeout timeout) {
  std::shared_ptr<Segment> segment = share_segment(name, members, timeout);
  return std::make_shared<ShmEngine>(std::make_shared<ShmGroup>(std::move(segment), std::move(members), timeout));
}

}  // namespace rankwise::runtime
