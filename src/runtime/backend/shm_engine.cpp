#include "runtime/backend/shm_engine.hpp"

#include "runtime/backend/shm/group.hpp"
#include "runtime/backend/shm/handover.hpp"

namespace rankwise::comm {
namespace {

class MailErrand final : public Errand {
 public:
  MailErrand(const std::shared_ptr<shm::Group>& group, shm::TransferPtr transfer)
      : group_(group), transfer_(std::move(transfer)) {}

  void finish(std::optional<Timeout> timeout) override {
    if (const auto group = group_.lock()) {
      group->mailbox.finish(transfer_, timeout);
    }
  }

  void hurry() override {
    if (const auto group = group_.lock()) {
      group->mailbox.hurry(transfer_);
    }
  }

 private:
  std::weak_ptr<shm::Group> group_;
  shm::TransferPtr transfer_;
};

class ShmEngine final : public Engine {
 public:
  explicit ShmEngine(std::shared_ptr<shm::Group> group) : group_(std::move(group)) {}

  [[nodiscard]] const Members& members() const override { return group_->seat.members(); }

  void barrier(const Request& request) override { group_->collectives.barrier(request); }

  void share(const Request& request, Bytes own, std::span<const Bytes> from) override {
    group_->collectives.share(request, own, from);
  }

  void deal(const Request& request, std::span<const Bytes> to, std::span<const Bytes> from) override {
    group_->collectives.deal(request, to, from);
  }

  void all_reduce(const Request& request, Bytes data) override { group_->collectives.all_reduce(request, data); }

  void reduce_scatter(const Request& request, std::span<const Bytes> pieces, Bytes output) override {
    group_->collectives.reduce_scatter(request, pieces, output);
  }

  std::shared_ptr<Errand> post(const shm::Letter& letter, shm::Completion completion) override {
    return std::make_shared<MailErrand>(group_, group_->mailbox.post(letter, std::move(completion)));
  }

  [[nodiscard]] std::optional<int> awaited() const override { return group_->seat.waiting_for(); }

  void close(Timeout grace) override {
    group_->mailbox.drain(grace);
    group_->close();
  }

 private:
  std::shared_ptr<shm::Group> group_;
};

}  // namespace

std::shared_ptr<Engine> make_shm_engine(std::string_view name, Members members, Timeout timeout) {
  std::shared_ptr<shm::Segment> segment = shm::share_segment(name, members, timeout);
  return std::make_shared<ShmEngine>(std::make_shared<shm::Group>(std::move(segment), std::move(members), timeout));
}

}  // namespace rankwise::comm
