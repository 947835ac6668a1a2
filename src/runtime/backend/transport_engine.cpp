#include "runtime/backend/wire_engine.hpp"

#include "runtime/backend/fold.hpp"
#include "runtime/backend/shm/reduce.hpp"
#include "runtime/backend/staging.hpp"
#include "runtime/backend/wire_mail.hpp"
#include "tensor/aten/dtype.hpp"

namespace rankwise::comm {
namespace {

using Pieces = std::vector<Bytes>;
using shm::part;

/// The scratch memory of a reduction, whatever its size.
constexpr size_t kScratch = size_t{16} << 20U;

/// Up to here every rank reduces all of the data itself, which saves an exchange.
constexpr size_t kReducedWhole = size_t{64} << 10U;

/// A multiple of every element's size.
constexpr size_t kGrain = 64;

struct Statement {
  Call call{};
  double factor = 1;
};

class WireEngine final : public Engine {
 public:
  explicit WireEngine(Wire::Setup setup) : wire_(std::move(setup)), rank_(members().rank), size_(members().size()) {}

  [[nodiscard]] const Members& members() const override { return wire_.members(); }
  [[nodiscard]] c10::Device device() const override { return wire_.device(); }

  void barrier(const Request& request) override { agree(request); }

  void share(const Request& request, Bytes own, std::span<const Bytes> from) override {
    agree(request);
    Pieces to(size_);
    for (int peer = 0; peer < size_; ++peer) {
      const bool wants = request.call.operation != Operation::kGather || peer == request.call.root;
      to[peer] = wants && (peer != rank_ || !from[peer].empty()) ? own : Bytes();
    }
    exchange(request, to, from, device());
  }

  void deal(const Request& request, std::span<const Bytes> to, std::span<const Bytes> from) override {
    agree(request);
    if (request.call.operation == Operation::kAllToAll) {
      std::vector<shm::Dealing> own(size_);
      for (int peer = 0; peer < size_; ++peer) {
        own[peer] = {to[peer].size(), from[peer].size()};
      }
      const std::vector<shm::Dealing> all = gather_records(request, std::span(own));
      std::vector<const shm::Dealing*> tables(size_);
      for (int peer = 0; peer < size_; ++peer) {
        tables[peer] = &all[peer * size_];
      }
      require_agreement(tables, request.call, members(), calls_);
    }
    exchange(request, to, from, device());
  }

  void all_reduce(const Request& request, Bytes data) override {
    agree(request);
    const auto wants = [&](int peer) { return request.call.root < 0 || request.call.root == peer; };
    Pieces shares(size_);
    if (data.size() * (size_ - 1) <= kReducedWhole) {
      for (int peer = 0; peer < size_; ++peer) {
        shares[peer] = wants(peer) ? data : Bytes();
      }
      return reduce_own(request, shares, shares[rank_]);
    }
    const size_t cell = std::min(largest_cell(), ((data.size() / size_ / kGrain) + 1) * kGrain);
    const at::Tensor spare = scratch(wants(rank_) ? 0 : cell);
    for (size_t offset = 0; offset < data.size(); offset += cell * size_) {
      for (int peer = 0; peer < size_; ++peer) {
        shares[peer] = part(data, offset + (peer * cell), cell);
      }
      const Bytes result = wants(rank_) ? shares[rank_] : bytes_of(spare).first(shares[rank_].size());
      reduce_own(request, shares, result);
      Pieces to(size_);
      for (int peer = 0; peer < size_; ++peer) {
        to[peer] = wants(peer) && peer != rank_ ? result : Bytes();
        shares[peer] = wants(rank_) && peer != rank_ ? shares[peer] : Bytes();
      }
      exchange(request, to, shares, device());
    }
  }

  void reduce_scatter(const Request& request, std::span<const Bytes> pieces, Bytes output) override {
    agree(request);
    const size_t cell = largest_cell();
    Pieces shares(size_);
    for (size_t offset = 0; offset < std::ranges::max(pieces, {}, &Bytes::size).size(); offset += cell) {
      std::ranges::transform(pieces, shares.begin(), [&](Bytes piece) { return part(piece, offset, cell); });
      reduce_own(request, shares, part(output, offset, cell));
    }
  }

  std::shared_ptr<Errand> post(const shm::Letter& letter, shm::Completion completion) override {
    return mail_.post(letter, std::move(completion));
  }

  [[nodiscard]] bool needs_batches() const override {
    return !wire_.has_tags() && wire_.backend().supportsCoalescing();
  }
  void begin_batch() override {
    if (needs_batches()) {
      mail_.begin_batch();
    }
  }
  void end_batch() override { mail_.end_batch(); }

  [[nodiscard]] std::optional<int> awaited() const override { return wire_.awaited(); }

  void close(Timeout grace) override {
    mail_.drain(grace);
    wire_.close();
    mail_.stop();
  }

 private:
  [[nodiscard]] size_t largest_cell() const { return kScratch / size_ / kGrain * kGrain; }

  [[nodiscard]] at::Tensor scratch(size_t bytes) const {
    const Unobserved unobserved;
    return at::empty({static_cast<std::int64_t>(bytes)}, at::TensorOptions(device()).dtype(at::kByte));
  }

  void exchange(const Request& request, std::span<const Bytes> to, std::span<const Bytes> from, c10::Device place) {
    wire_.require_in_step(request.call.operation);
    if (!failure_.empty()) {
      throw unusable(members(), request.call.operation, failure_);
    }
    try {
      wire_.exchange(request, to, from, place);
    } catch (const std::exception& error) {
      failure_ = error.what();
      throw;
    }
  }

  /// Every rank's records, one rank after another.
  template <typename Record>
  std::vector<Record> gather_records(const Request& request, std::span<Record> own) {
    std::vector<Record> all(own.size() * size_);
    Pieces from(size_);
    for (int peer = 0; peer < size_; ++peer) {
      from[peer] = std::as_writable_bytes(std::span(all).subspan(peer * own.size(), own.size()));
    }
    exchange(request, Pieces(size_, std::as_writable_bytes(own)), from, c10::kCPU);
    return all;
  }

  void agree(const Request& request) {
    ++calls_;
    Statement own{request.call, request.factor};
    std::vector<Call> calls;
    factors_.clear();
    for (const Statement& statement : gather_records(request, std::span<Statement>(&own, 1))) {
      calls.push_back(statement.call);
      factors_.push_back(statement.factor);
    }
    require_agreement(calls, members(), calls_);
  }

  /// Sends `shares[r]` to each rank r, and reduces the shares for this rank into `output`.
  void reduce_own(const Request& request, Pieces shares, Bytes output) {
    const Bytes own = std::exchange(shares[rank_], Bytes());
    const at::Tensor room = scratch(own.size() * (size_ - 1));
    Pieces leaves(size_);
    for (int peer = 0; peer < size_; ++peer) {
      leaves[peer] =
          peer == rank_ ? Bytes() : part(bytes_of(room), own.size() * (peer - (peer > rank_ ? 1 : 0)), own.size());
    }
    exchange(request, shares, leaves, device());
    leaves[rank_] = own;

    const Call& call = request.call;
    if (device().is_cpu()) {
      std::vector<const std::byte*> inputs;
      std::ranges::transform(leaves, std::back_inserter(inputs), &Bytes::data);
      return shm::reduce({call.arithmetic, call.reduction, inputs, factors_}, own.size(), output.data());
    }
    const Unobserved unobserved;
    const auto typed = [&](Bytes bytes) { return as_tensor(bytes, device(), tensor::scalar_type_of(call.arithmetic)); };
    std::vector<at::Tensor> tensors;
    std::ranges::transform(leaves, std::back_inserter(tensors), typed);
    typed(output).copy_(fold(tensors, call.reduction, factors_));
  }

  Wire wire_;
  WireMail mail_{wire_};
  int rank_;
  int size_;
  std::uint64_t calls_ = 0;
  std::vector<double> factors_;
  std::string failure_;
};

}  // namespace

std::shared_ptr<Engine> make_wire_engine(Wire::Setup setup) { return std::make_shared<WireEngine>(std::move(setup)); }

}  // namespace rankwise::comm
