#include "rankwise/trainer.hpp"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "comm/fold.hpp"
#include "parallel/bucket.hpp"
#include "parallel/buffers.hpp"
#include "parallel/checkpoint.hpp"
#include "parallel/exchange.hpp"
#include "parallel/norm.hpp"
#include "parallel/random.hpp"
#include "parallel/recording.hpp"
#include "parallel/schedule.hpp"

namespace rankwise {

using parallel::Bucket;
using parallel::NamedParameter;
using parallel::Tensors;

namespace {

/// A NaN's sign depends on whether it has passed through a collective.
double with_one_nan(double value) { return std::isnan(value) ? std::numeric_limits<double>::quiet_NaN() : value; }

}  // namespace

struct Trainer::State {
  void begin_step();
  void advance();
  at::Tensor run_microbatch(std::int64_t turn, const std::function<at::Tensor(std::int64_t)>& loss,
                            parallel::BorrowedGenerators& generators);
  double end_step(const Tensors& losses, parallel::BufferChanges& buffers);
  void require_own(const torch::optim::Optimizer& optimizer) const;
  bool adjust_loss_scale();

  [[nodiscard]] std::int64_t turns() const {
    return mesh.options.microbatches / mesh.dp->getSize() / mesh.fsdp->getSize();
  }

  AnyParallel model;
  parallel::Wrapper& wrapper;
  parallel::Context& mesh;
  std::optional<LossScaling> scaling;
  std::vector<NamedParameter> parameters{};
  std::vector<std::shared_ptr<Bucket>> buckets{};  ///< In the order in which a backward pass tends to complete them.
  parallel::Progress progress{};
  size_t next_bucket = 0;
  bool is_last_turn = false;
  bool has_gradients = false;
  bool has_compared_copies = false;
};

Trainer::Trainer(const AnyParallel& model, std::optional<LossScaling> scaling) {
  parallel::Wrapper& wrapper = parallel::Wrapper::of(model);
  state_ = std::make_unique<State>(State{model, wrapper, *wrapper.mesh, scaling});
  State& state = *state_;
  if (scaling) {
    int exponent = 0;
    TORCH_CHECK_VALUE(std::frexp(scaling->initial, &exponent) == 0.5 && scaling->growth_interval > 0,
                      "Trainer: loss scaling needs a power of two and a positive interval, got ", scaling->initial,
                      " and ", scaling->growth_interval);
    state.progress.loss_scale = scaling->initial;
  }
  state.parameters = parameters_of(*wrapper.module, state.mesh);
  std::set<const Bucket*> seen;
  for (const NamedParameter& named : state.parameters) {
    for (const parallel::Piece& piece : named.parameter->pieces) {
      std::shared_ptr<Bucket> bucket = piece.bucket.lock();
      if (!bucket) {
        state.mesh.refuse("Trainer", named.name + " is not reduced; wrap the model in replicate or fully_shard");
      }
      if (seen.insert(bucket.get()).second) {
        state.buckets.push_back(std::move(bucket));
      }
    }
  }
  std::ranges::reverse(state.buckets);
}

Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;
Trainer::~Trainer() = default;

void Trainer::State::begin_step() {
  for (const NamedParameter& named : parameters) {
    parallel::Parameter& parameter = *named.parameter;
    parameter.follow_original();
    const std::int64_t version = parameter.pieces.front().tensor._version();
    TORCH_CHECK(parameter.sealed_version.value_or(version) == version, named.name,
                " was changed after it was split or sharded, which gives other weights at each layout; initialise a "
                "layer before you wrap it, or use load_weights");
    parameter.sealed_version.reset();
  }
  for (const std::shared_ptr<Bucket>& bucket : buckets) {
    // The Schedule submits those that are sharded, at points that are the same on all ranks.
    bucket->begin_step([this, own = bucket.get()] {
      if (!own->is_sharded()) {
        own->submit();
        advance();
      }
    });
    bucket->is_sharded() ? void() : bucket->hold();
  }
  next_bucket = 0;
}

// Ranks may complete their buckets in different orders, as when one leaves a parameter unused. They reduce them in one.
void Trainer::State::advance() {
  for (; is_last_turn && next_bucket < buckets.size() && buckets[next_bucket]->is_complete(); ++next_bucket) {
    if (parallel::Reduction* reduction = buckets[next_bucket]->reduction()) {
      reduction->combine_replicas();
    }
  }
}

at::Tensor Trainer::State::run_microbatch(std::int64_t turn, const std::function<at::Tensor(std::int64_t)>& loss,
                                          parallel::BorrowedGenerators& generators) {
  const std::int64_t microbatch = microbatch_at(turn, mesh);
  mesh.random_key = parallel::subkey(parallel::subkey(mesh.options.seed, progress.steps), microbatch);
  generators.seed(mesh.random_key);
  is_last_turn = turn + 1 == turns();
  std::ranges::for_each(buckets, &Bucket::begin_microbatch);
  const auto forward = [&] {
    const at::Tensor value = loss(microbatch);
    TORCH_CHECK_VALUE(value.defined() && value.numel() == 1 && value.is_floating_point(),
                      "Trainer::accumulate: the loss must be one floating-point number, got ",
                      value.defined() ? fmt::format("{}{}", value.toString(), value.sizes().vec()) : "none");
    // The loss scale itself would overflow float16.
    return value.to(comm::widened(value.scalar_type())).reshape({});
  };
  const double seed = progress.loss_scale / static_cast<double>(mesh.options.microbatches);
  at::Tensor value = mesh.schedule->train(forward, seed, is_last_turn);
  for (const std::shared_ptr<Bucket>& bucket : buckets) {
    bucket->submit();
    bucket->reduction() == nullptr ? void() : bucket->reduction()->settle();
  }
  advance();
  return value;
}

double Trainer::State::end_step(const Tensors& losses, parallel::BufferChanges& buffers) {
  // One vector carries each microbatch's loss, which only one rank fills in, and the flags.
  const std::int64_t microbatches = mesh.options.microbatches;
  std::vector<double> facts(microbatches);
  for (std::int64_t turn = 0; const at::Tensor& loss : losses) {
    facts[microbatch_at(turn++, mesh)] = loss.item<double>();
  }
  std::ranges::for_each(buckets, [&](const auto& bucket) { bucket->report_use(facts); });
  buffers.report(facts);
  const at::Tensor shared = at::from_blob(facts.data(), {std::ssize(facts)}, at::kDouble);
  parallel::all_reduce(mesh.fsdp, shared);
  parallel::all_reduce(mesh.dp, shared);

  std::span<const double> flags = std::span(facts).subspan(microbatches);
  for (const std::shared_ptr<Bucket>& bucket : buckets) {
    bucket->is_sharded() ? void() : bucket->release();
    bucket->end_step(flags, progress.loss_scale);
  }
  buffers.apply(flags);
  return std::accumulate(facts.begin(), facts.begin() + microbatches, 0.0) / static_cast<double>(microbatches);
}

double Trainer::accumulate(const std::function<at::Tensor(std::int64_t)>& loss) {
  State& state = *state_;
  parallel::Context& mesh = state.mesh;
  TORCH_CHECK(at::GradMode::is_enabled() && !mesh.schedule->is_training(),
              "Trainer::accumulate cannot be called under no_grad, or from within another call of it");
  record_model(state.wrapper);
  state.has_gradients = false;
  const auto tidy = c10::make_scope_exit([&] {
    mesh.schedule->reset();
    std::ranges::for_each(state.buckets, &Bucket::reset);
    mesh.random_key = parallel::subkey(parallel::subkey(mesh.options.seed, state.progress.steps), -1);
  });
  parallel::BorrowedGenerators generators(mesh.options.device);
  parallel::BufferChanges buffers(state.wrapper.module->buffers(), mesh);
  state.begin_step();
  Tensors losses;
  for (std::int64_t turn = 0; turn < state.turns(); ++turn) {
    losses.push_back(state.run_microbatch(turn, loss, generators));
    buffers.take(microbatch_at(turn, mesh));
  }
  const double mean = state.end_step(losses, buffers);
  if (!std::exchange(state.has_compared_copies, true)) {
    require_equal_copies(state.parameters, mesh);
  }
  state.has_gradients = true;
  return with_one_nan(mean);
}

double Trainer::clip_grad_norm(double max_norm) {
  TORCH_CHECK_VALUE(max_norm > 0, "Trainer::clip_grad_norm: the limit must be positive, got ", max_norm);
  const double norm = gradient_norm(state_->parameters, state_->mesh);
  if (const double factor = max_norm / (norm + 1e-6); std::isfinite(norm) && factor < 1) {
    for (const NamedParameter& named : state_->parameters) {
      for (const parallel::Piece& piece : named.parameter->pieces) {
        if (piece.tensor.grad().defined()) {
          piece.tensor.grad().mul_(factor);
        }
      }
    }
  }
  return with_one_nan(norm);
}

void Trainer::State::require_own(const torch::optim::Optimizer& optimizer) const {
  std::unordered_map<const c10::TensorImpl*, int> held;
  for (const NamedParameter& named : parameters) {
    for (const parallel::Piece& piece : named.parameter->pieces) {
      held[piece.tensor.unsafeGetTensorImpl()] = 0;
    }
  }
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& tensor : group.params()) {
      const auto own = held.find(tensor.unsafeGetTensorImpl());
      TORCH_CHECK(own != held.end(), "Trainer: the optimizer holds a tensor whose gradient nothing would reduce; make ",
                  "it a parameter of the model, and make the optimizer from the wrapper's parameters()");
      TORCH_CHECK(++own->second == 1,
                  "Trainer: the optimizer holds a tied weight twice; make it from the wrapper's parameters()");
    }
  }
}

/// Returns whether the gradients are finite.
bool Trainer::State::adjust_loss_scale() {
  const bool is_finite = std::isfinite(gradient_norm(parameters, mesh));
  if (!is_finite || ++progress.steps_at_scale == scaling->growth_interval) {
    progress.loss_scale = std::clamp(progress.loss_scale * (is_finite ? 2 : 0.5), 0x1p-24, 0x1p64);
    progress.steps_at_scale = 0;
  }
  return is_finite;
}

bool Trainer::step(torch::optim::Optimizer& optimizer) {
  State& state = *state_;
  TORCH_CHECK(std::exchange(state.has_gradients, false), "Trainer::step needs a call of accumulate before it");
  state.require_own(optimizer);
  const bool updates = !state.scaling || state.adjust_loss_scale();
  ++state.progress.steps;
  if (updates) {
    record_step(state.wrapper, optimizer, [&] { optimizer.step(); });
  }
  return updates;
}

std::int64_t Trainer::steps() const { return state_->progress.steps; }
double Trainer::loss_scale() const { return state_->progress.loss_scale; }

void Trainer::save(const std::filesystem::path& file, const torch::optim::Optimizer& optimizer) const {
  state_->require_own(optimizer);
  save_checkpoint(file, state_->wrapper, optimizer, state_->progress);
}

void Trainer::load(const std::filesystem::path& file, torch::optim::Optimizer& optimizer) {
  state_->require_own(optimizer);
  state_->progress = load_checkpoint(file, state_->wrapper, optimizer);
  state_->has_gradients = false;
  if (!state_->scaling) {
    state_->progress.loss_scale = 1;
  }
}

}  // namespace rankwise
