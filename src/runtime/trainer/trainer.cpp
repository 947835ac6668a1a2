#include "rankwise/trainer.hpp"

#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>

#include "runtime/data_parallel/reducer.hpp"
#include "runtime/data_parallel/shard_scheduler.hpp"
#include "runtime/mesh/random.hpp"
#include "runtime/pipeline/backward.hpp"
#include "runtime/pipeline/schedule/simulation.hpp"
#include "runtime/pipeline/stages.hpp"
#include "runtime/trainer/checkpoint.hpp"
#include "runtime/trainer/norm.hpp"
#include "runtime/wrapper/recording.hpp"

namespace rankwise {

using namespace runtime;

namespace {

/// A NaN's sign depends on whether it has passed through a collective.
double with_canonical_nan(double value) { return std::isnan(value) ? std::numeric_limits<double>::quiet_NaN() : value; }

at::Tensor as_loss(const at::Tensor& value) {
  TORCH_CHECK_VALUE(value.defined() && value.numel() == 1 && value.is_floating_point(),
                    "Trainer::accumulate: the loss must be one floating-point number, got ",
                    value.defined() ? fmt::format("{}{}", value.toString(), value.sizes().vec()) : "none");
  // Widened, because the loss scale itself would overflow float16.
  return value.to(widened(value.scalar_type())).reshape({});
}

}  // namespace

struct Trainer::State {
  /// `run` is given the step's seed and the gradient of each loss, and returns this rank's losses.
  double accumulate(const std::function<Tensors(std::uint64_t key, double loss_gradient)>& run);
  void begin_step();
  Tensors run_microbatches(const std::function<at::Tensor(std::int64_t)>& loss, std::uint64_t key,
                           double loss_gradient);
  double end_step(const Tensors& losses);
  void require_own(const torch::optim::Optimizer& optimizer) const;
  bool adjust_loss_scale();

  AnyParallel model;
  Wrapper& wrapper;
  MeshContext& mesh;
  ShardScheduler& shards;
  std::optional<LossScaling> scaling;
  std::vector<NamedParameter> parameters{};
  Buckets buckets{};                                 ///< Includes the buckets of other stages.
  std::map<Bucket*, std::vector<int>> own_layers{};  ///< This rank's layers that use each of its buckets.
  std::map<int, BufferChanges> buffers{};            ///< By layer, during a step.
  Progress progress{};
  bool has_gradients = false;
  bool has_compared_copies = false;
};

Trainer::Trainer(const AnyParallel& model, std::optional<LossScaling> scaling) {
  Wrapper& wrapper = Wrapper::of(model);
  state_ = std::make_unique<State>(State{model, wrapper, *wrapper.mesh, ShardScheduler::of(*wrapper.mesh), scaling});
  State& state = *state_;
  if (scaling) {
    int exponent = 0;
    TORCH_CHECK_VALUE(std::frexp(scaling->initial, &exponent) == 0.5 && scaling->growth_interval > 0,
                      "Trainer: loss scaling needs a power of two and a positive interval, got ", scaling->initial,
                      " and ", scaling->growth_interval);
    state.progress.loss_scale = scaling->initial;
  }
  const Stages* stages = wrapper.stages.get();
  if (stages != nullptr) {
    stages->require_complete(wrapper, "Trainer");
    state.mesh.refuse_if(!trains(stages->schedule), "Trainer", "the pipeline's schedule has no backward passes");
  }
  state.mesh.refuse_if(stages == nullptr && state.mesh.pp->getSize() > 1, "Trainer",
                       "the model is no Pipeline, so pp must be 1");
  state.parameters = parameters_of(*wrapper.module, state.mesh);
  for (const NamedParameter& named : state.parameters) {
    state.mesh.refuse_if(named.parameter->blocks.front().bucket.expired(), "Trainer",
                         "{} is not reduced; wrap the model in replicate or fully_shard", named.name);
  }
  state.buckets = buckets_of(state.parameters);
  for (const int layer : stages == nullptr ? std::vector{0} : stages->layers_on(state.mesh.pp->getRank())) {
    for (const std::shared_ptr<Bucket>& bucket : stages == nullptr ? state.buckets : stages->layers[layer].buckets) {
      state.own_layers[bucket.get()].push_back(layer);
    }
  }
}

Trainer::Trainer(Trainer&&) noexcept = default;
Trainer& Trainer::operator=(Trainer&&) noexcept = default;
Trainer::~Trainer() = default;

void Trainer::State::begin_step() {
  for (const NamedParameter& named : parameters) {
    Parameter& parameter = *named.parameter;
    parameter.sync_with_original();
    const std::int64_t version = parameter.blocks.front().tensor._version();
    TORCH_CHECK(parameter.initial_version.value_or(version) == version, named.name,
                " was changed after it was split or sharded, which gives other weights at each layout; initialise a "
                "layer before you wrap it, or use load_weights");
    parameter.initial_version.reset();
  }
  for (const auto& [bucket, layers] : own_layers) {
    bucket->gradients.begin_step(layers);
    bucket->flat.is_sharded() ? void() : bucket->parameters.gather();
  }
  if (!wrapper.stages) {
    buffers.try_emplace(0, wrapper.module->buffers(), mesh);
    return;
  }
  for (const int layer : wrapper.stages->layers_on(mesh.pp->getRank())) {
    buffers.try_emplace(layer, wrapper.stages->layers[layer].container->module->buffers(), mesh);
  }
}

Tensors Trainer::State::run_microbatches(const std::function<at::Tensor(std::int64_t)>& loss, std::uint64_t key,
                                         double loss_gradient) {
  GeneratorGuard generators(mesh.options.device);
  Reducer reducer(buckets, 0);
  Tensors losses;
  for (std::int64_t local_index = 0; local_index < mesh.local_microbatches(); ++local_index) {
    const std::int64_t microbatch = microbatch_at(local_index, mesh);
    const bool is_last_microbatch = local_index + 1 == mesh.local_microbatches();
    mesh.random_key = subkey(key, microbatch);
    generators.seed(mesh.random_key);
    TrainingPass pass;
    Backward backward;
    reducer.begin(is_last_microbatch);
    shards.forward(pass, [&] {
      const at::Tensor value = as_loss(loss(microbatch));
      backward.set_outputs({value});
      losses.push_back(value.detach());
    });
    shards.backward(pass, true, is_last_microbatch,
                    [&] { backward.whole({at::full_like(losses.back(), loss_gradient)}, pass.markers); });
    shards.end_backward_passes();
    reducer.end();
    reducer.wait_reduce_scatter();
    buffers.at(0).record(microbatch);
  }
  return losses;
}

double Trainer::State::end_step(const Tensors& losses) {
  // One all-reduce carries each microbatch's loss, which only one rank fills in, and the flags of buckets and buffers.
  const std::int64_t microbatches = mesh.options.microbatches;
  std::vector<double> totals(microbatches);
  for (std::int64_t local_index = 0; const at::Tensor& loss : losses) {
    totals[microbatch_at(local_index++, mesh)] = loss.item<double>();
  }
  std::ranges::for_each(buckets, [&](const auto& bucket) { bucket->gradients.append_used_flags(totals); });
  const std::int64_t of_all_stages = std::ssize(totals);
  std::ranges::for_each(buffers, [&](const auto& layer) { layer.second.append_flags(totals); });
  const at::Tensor shared = at::from_blob(totals.data(), {std::ssize(totals)}, at::kDouble);
  all_reduce(mesh.fsdp, shared);
  all_reduce(mesh.dp, shared);
  all_reduce(mesh.pp, shared.narrow(0, 0, of_all_stages));

  std::span<const double> flags = std::span(totals).subspan(microbatches);
  TiedGradients tied;
  for (const std::shared_ptr<Bucket>& bucket : buckets) {
    bucket->parameters.is_gathered() ? bucket->parameters.release() : void();
    bucket->gradients.wait(flags, progress.loss_scale, tied);
  }
  sum_tied_gradients(std::move(tied), parameters, mesh);
  std::ranges::for_each(buffers, [&](auto& layer) { layer.second.apply(flags); });
  return std::accumulate(totals.begin(), totals.begin() + microbatches, 0.0) / static_cast<double>(microbatches);
}

double Trainer::State::accumulate(const std::function<Tensors(std::uint64_t, double)>& run) {
  TORCH_CHECK(at::GradMode::is_enabled() && !mesh.is_in_step,
              "Trainer::accumulate cannot be called under no_grad, or from within another call of it");
  record_model(wrapper);
  has_gradients = false;
  mesh.is_in_step = true;
  const std::uint64_t key = subkey(mesh.options.seed, progress.steps);
  const auto clean_up = c10::make_scope_exit([&] {
    shards.reset();
    for (const std::shared_ptr<Bucket>& bucket : buckets) {
      bucket->gradients.reset();
      bucket->parameters.release_all();
    }
    buffers.clear();
    mesh.random_key = subkey(key, -1);
    mesh.is_in_step = false;
  });
  begin_step();
  const double mean = end_step(run(key, progress.loss_scale / static_cast<double>(mesh.options.microbatches)));
  if (!std::exchange(has_compared_copies, true)) {
    require_equal_copies(parameters, mesh);
  }
  has_gradients = true;
  return with_canonical_nan(mean);
}

double Trainer::accumulate(const std::function<at::Tensor(std::int64_t)>& loss) {
  TORCH_CHECK_VALUE(!state_->wrapper.stages, "Trainer::accumulate: a Pipeline needs a function that returns Arguments");
  return state_->accumulate(
      [&](std::uint64_t key, double loss_gradient) { return state_->run_microbatches(loss, key, loss_gradient); });
}

double Trainer::accumulate(const std::function<Arguments(std::int64_t)>& arguments,
                           const std::function<at::Tensor(const Tensors&, const Arguments&)>& loss) {
  TORCH_CHECK_VALUE(state_->wrapper.stages, "Trainer::accumulate: the model is no Pipeline, so return the loss");
  const auto checked = [&](const Tensors& results, const Arguments& given) {
    return as_loss(loss ? loss(results, given) : results.empty() ? at::Tensor() : results.front());
  };
  return state_->accumulate([&](std::uint64_t key, double loss_gradient) {
    return train_pipeline(state_->wrapper, {arguments, checked, loss_gradient, key, state_->buffers});
  });
}

double Trainer::clip_grad_norm(double max_norm) {
  TORCH_CHECK_VALUE(max_norm > 0, "Trainer::clip_grad_norm: the limit must be positive, got ", max_norm);
  const double norm = gradient_norm(state_->parameters, state_->mesh);
  if (const double factor = max_norm / (norm + 1e-6);
      std::isfinite(norm) && factor < 1 && record_clipping(state_->wrapper)) {
    for (const NamedParameter& named : state_->parameters) {
      for (const Block& block : named.parameter->blocks) {
        if (block.tensor.grad().defined()) {
          block.tensor.grad().mul_(factor);
        }
      }
    }
  }
  return with_canonical_nan(norm);
}

void Trainer::State::require_own(const torch::optim::Optimizer& optimizer) const {
  std::unordered_map<const c10::TensorImpl*, int> held;
  for (const NamedParameter& named : parameters) {
    for (const Block& block : named.parameter->blocks) {
      if (named.parameter->is_on(mesh)) {
        held[block.tensor.unsafeGetTensorImpl()] = 0;
      }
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
