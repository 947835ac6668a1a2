#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>

#include "runtime/data_parallel/reducer.hpp"
#include "runtime/data_parallel/shard_scheduler.hpp"
#include "runtime/mesh/random.hpp"
#include "runtime/pipeline/backward.hpp"
#include "runtime/pipeline/pipeline_p2p.hpp"
#include "runtime/pipeline/schedule/simulation.hpp"
#include "runtime/pipeline/stages.hpp"
#include "runtime/wrapper/recording.hpp"

// Every layer has an autograd graph of its own and gets copies of its inputs, on one rank too, and the generators'
// state is sent with them. So it makes no difference to a layer where the stages begin.
namespace rankwise::runtime {
namespace {

using Kind = Action::Kind;

constexpr int kResultsChannel = 0;  // Free, since nothing is sent forward into stage 0.
int channel_into(int stage, Kind kind) { return (2 * stage) + (kind == Kind::kForward ? 0 : 1); }

Tensors all_of(const Arguments& arguments) {
  Tensors all = arguments.positional;
  std::ranges::for_each(arguments.named, [&](const auto& each) { all.push_back(each.second); });
  return all;
}

Sizes versions_of(const Arguments& arguments) {
  return c10::fmap(all_of(arguments),
                   [](const at::Tensor& tensor) { return tensor.defined() ? version_of(tensor) : 0; });
}

class Executor {
 public:
  /// With no `step`, only forward passes can be run, and the microbatches are numbered from `first`.
  Executor(const Wrapper& model, const Schedule& schedule, const PipelineStep* step,
           std::function<Arguments(std::int64_t)> arguments, std::int64_t first = 0)
      : model_(model),
        mesh_(*model.mesh),
        stages_(*model.stages),
        schedule_(schedule),
        step_(step),
        make_arguments_(std::move(arguments)),
        first_(first),
        key_(step == nullptr ? mesh_.random_key : step->key) {
    for (const int layer : stages_.layers_on(rank_)) {
      reducers_.try_emplace(layer, stages_.layers[layer].buckets, layer);
    }
    for (int stage = 0; stage < schedule.stages(); ++stage) {
      last_own_stage_ = schedule.rank_of(stage) == rank_ ? stage : last_own_stage_;
    }
  }

  /// Returns the last stage's results, or its loss, for each microbatch. Without a step, every rank gets them.
  std::vector<Tensors> run() && {
    TORCH_CHECK(!stages_.was_interrupted,
                "Pipeline: an exception has ended an earlier call half-way, so the ranks are ",
                "out of step; start the job again");
    stages_.was_interrupted = schedule_.ranks() > 1;
    for (const auto& [kind, stage, local_index] : schedule_.actions(rank_)) {
      kind == Kind::kForward ? forward(stage, local_index) : backward(kind, stage, local_index);
    }
    if (step_ == nullptr) {
      share_results();
    }
    p2p_.finish();
    stages_.was_interrupted = false;
    return std::move(results_);
  }

 private:
  /// One microbatch in one layer, from its forward pass to the end of its backward pass.
  struct LayerPass {
    Backward backward;
    TrainingPass pass;
  };

  [[nodiscard]] bool is_last(int stage) const { return stage + 1 == schedule_.stages(); }
  [[nodiscard]] std::int64_t number_of(int local_index) const {
    return step_ == nullptr ? first_ + local_index : microbatch_at(local_index, mesh_);
  }

  [[nodiscard]] std::pair<int, int> layers_of(int stage) const {
    const auto [first, end] = std::ranges::equal_range(stages_.stage_of, stage);
    return {first - stages_.stage_of.begin(), end - stages_.stage_of.begin()};
  }

  void forward(int stage, int local_index) {
    const bool begins = !arguments_.contains(local_index);
    const Arguments& arguments = begins ? begin_microbatch(local_index) : arguments_[local_index];
    const Sizes versions = versions_of(arguments);
    Tensors values = stage == 0 ? detached_copies(arguments.positional) : receive_forward(stage);
    const auto body = [&] {
      shards_.within(stages_.units[stage],
                     [&] { values = forward_stage(stage, local_index, std::move(values), arguments); });
      return std::move(values);
    };
    const bool ends = stage == last_own_stage_;
    values =
        record_stage(model_, {local_index, step_ != nullptr, begins, ends, is_last(stage)}, all_of(arguments), body);
    is_last(stage) ? finish_forward(local_index, values, arguments) : send_forward(std::move(values), stage + 1);
    TORCH_CHECK(versions == versions_of(arguments),
                "Pipeline: a named argument was changed in place, which the layers on other ranks would not see");
    if (ends) {
      arguments_.erase(local_index);
    }
  }

  const Arguments& begin_microbatch(int local_index) {
    mesh_.random_key = subkey(key_, number_of(local_index));
    generators_.seed(mesh_.random_key);
    Arguments& arguments = arguments_[local_index] = make_arguments_(number_of(local_index));
    const auto wants_gradient = [](const at::Tensor& tensor) { return tensor.defined() && tensor.requires_grad(); };
    TORCH_CHECK_VALUE(step_ == nullptr || std::ranges::none_of(all_of(arguments), wants_gradient),
                      "Pipeline: an argument requires a gradient, which nothing would reduce; detach it, or compute it "
                      "in a layer");
    // The caller may fill the same tensors for the next microbatch, which some schedules begin before this one ends.
    for (auto& [name, tensor] : arguments.named) {
      tensor = tensor.defined() ? tensor.clone() : tensor;
    }
    return arguments;
  }

  void send_forward(Tensors tensors, int stage) {
    std::ranges::move(generators_.states(), std::back_inserter(tensors));
    tensors.push_back(at::scalar_tensor(static_cast<std::int64_t>(mesh_.random_key), at::kLong));
    p2p_.send(std::move(tensors), schedule_.rank_of(stage), channel_into(stage, Kind::kForward));
  }

  Tensors receive_forward(int stage) {
    Tensors tensors = p2p_.receive(schedule_.rank_of(stage - 1), channel_into(stage, Kind::kForward));
    mesh_.random_key = tensors.back().item<std::int64_t>();
    tensors.pop_back();
    generators_.take_states(tensors);
    return tensors;
  }

  /// Runs the stage's layers. Returns the next stage's inputs, or the last layer's own results.
  Tensors forward_stage(int stage, int local_index, Tensors values, const Arguments& arguments) {
    Tensors outputs;
    for (auto [layer, end] = layers_of(stage); layer < end; ++layer) {
      const auto call = [&, at = layer] { outputs = call_layer(at, std::move(values), arguments); };
      const bool has_next = layer + 1 < std::ssize(stages_.layers);
      if (step_ == nullptr) {
        call();
      } else {
        LayerPass& layer_pass = layer_passes_[{layer, local_index}];
        for (const at::Tensor& value : values) {
          const bool wants_gradient = value.defined() && value.requires_grad();
          layer_pass.backward.add_input(wants_gradient ? value.requires_grad_(false) : value, wants_gradient);
        }
        record_copies(std::exchange(outputs, {}), values);
        shards_.forward(layer_pass.pass, call);
        has_next ? layer_pass.backward.set_outputs(outputs) : void();
      }
      values = has_next ? detached_copies(outputs) : outputs;
      if (has_next && step_ != nullptr) {
        record_buffers(layer, local_index);
      }
    }
    return values;
  }

  [[nodiscard]] Tensors call_layer(int index, Tensors inputs, const Arguments& arguments) const {
    const Stages::Layer& layer = stages_.layers[index];
    const size_t positional = inputs.size();
    for (const std::string& name : layer.named) {
      const auto found = arguments.named.find(name);
      TORCH_CHECK_VALUE(found != arguments.named.end(), "Pipeline: layer ", index, " takes \"", name,
                        "\", which is not among the microbatch's named arguments");
      inputs.push_back(found->second);
    }
    return layer.container->call_unrecorded(std::move(inputs), [&](const Tensors& given) {
      std::optional<Tensors> outputs = layer.forward(given);
      TORCH_CHECK_VALUE(outputs, fmt::format("Pipeline: layer {} cannot be called with the {} tensors of {} and {} "
                                             "named ones; it must take from 1 to 12 tensors",
                                             index, positional, index == 0 ? "the microbatch" : "the layer before",
                                             layer.named.size()));
      return *std::move(outputs);
    });
  }

  void record_buffers(int layer, int local_index) {
    for (const at::Tensor& changed : step_->buffers.at(layer).record(number_of(local_index))) {
      const auto users = stages_.buffer_layers.find(changed.unsafeGetTensorImpl());
      TORCH_CHECK(users == stages_.buffer_layers.end() || users->second.size() == 1,
                  fmt::format("Pipeline: layers {} share a buffer, so none may change it", users->second));
    }
  }

  void finish_forward(int local_index, const Tensors& results, const Arguments& arguments) {
    if (step_ == nullptr) {
      return results_.push_back(detached_copies(results));
    }
    const int layer = static_cast<int>(stages_.layers.size()) - 1;
    LayerPass& layer_pass = layer_passes_.at({layer, local_index});
    at::Tensor loss;
    shards_.forward(layer_pass.pass, [&] { loss = step_->loss(results, arguments); });
    layer_pass.backward.set_outputs({loss});
    record_buffers(layer, local_index);
    results_.push_back({loss.detach()});
  }

  void backward(Kind kind, int stage, int local_index) {
    Tensors gradients;
    if (kind != Kind::kBackwardWeight) {
      gradients = is_last(stage) ? Tensors{at::full_like(results_[local_index].front(), step_->loss_gradient)}
                                 : p2p_.receive(schedule_.rank_of(stage + 1), channel_into(stage, kind));
    }
    const auto [first, end] = layers_of(stage);
    for (int layer = end - 1; layer >= first; --layer) {
      gradients = detached_copies(backward_layer(kind, layer, local_index, gradients));
    }
    if (kind != Kind::kBackwardWeight && stage > 0) {
      p2p_.send(std::move(gradients), schedule_.rank_of(stage - 1), channel_into(stage - 1, kind));
    }
    shards_.end_backward_passes();
    for (int layer = end - 1; layer >= first && kind != Kind::kBackwardInput; --layer) {
      reducers_.at(layer).wait_reduce_scatter();
    }
  }

  Tensors backward_layer(Kind kind, int layer, int local_index, const Tensors& gradients) {
    LayerPass& layer_pass = layer_passes_.at({layer, local_index});
    const Tensors& markers = layer_pass.pass.markers;
    const bool reaches_weights = kind != Kind::kBackwardInput;
    const bool is_last_microbatch = local_index + 1 == schedule_.microbatches();
    Tensors result;
    reaches_weights ? reducers_.at(layer).begin(is_last_microbatch) : void();
    step_->buffers.at(layer).replay(number_of(local_index), [&] {
      shards_.backward(layer_pass.pass, reaches_weights, is_last_microbatch, [&] {
        if (kind == Kind::kBackwardWeight) {
          return layer_pass.backward.weight_part(markers);
        }
        result = reaches_weights ? layer_pass.backward.whole(gradients, markers)
                                 : layer_pass.backward.input_part(gradients, markers);
      });
    });
    if (reaches_weights) {
      reducers_.at(layer).end();
      layer_passes_.erase({layer, local_index});
    }
    return result;
  }

  void share_results() {
    const int last = schedule_.rank_of(schedule_.stages() - 1);
    for (int local_index = 0; local_index < schedule_.microbatches(); ++local_index) {
      for (int peer = 0; rank_ == last && peer < schedule_.ranks(); ++peer) {
        peer == last ? void() : p2p_.send(results_[local_index], peer, kResultsChannel);
      }
      rank_ == last ? void() : results_.push_back(p2p_.receive(last, kResultsChannel));
    }
  }

  const Wrapper& model_;
  MeshContext& mesh_;
  Stages& stages_;
  const Schedule& schedule_;
  const PipelineStep* step_;
  std::function<Arguments(std::int64_t)> make_arguments_;
  std::int64_t first_;
  std::uint64_t key_;
  int rank_ = mesh_.pp->getRank();
  int last_own_stage_ = 0;
  ShardScheduler& shards_ = ShardScheduler::of(mesh_);
  PipelineP2p p2p_{mesh_};
  GeneratorGuard generators_{mesh_.options.device};
  std::map<int, Reducer> reducers_;
  std::map<int, Arguments> arguments_;
  std::map<std::pair<int, int>, LayerPass> layer_passes_;
  std::vector<Tensors> results_;
};

}  // namespace

Tensors train_pipeline(const Wrapper& model, const PipelineStep& step) {
  const std::vector<Tensors> results = Executor(model, model.stages->schedule, &step, step.arguments).run();
  return c10::fmap(results, [](const Tensors& result) { return result.front(); });
}

std::vector<Arguments> evaluate_pipeline(const Wrapper& model, const std::vector<Arguments>& microbatches) {
  MeshContext& mesh = *model.mesh;
  TORCH_CHECK(!mesh.is_in_step, "Pipeline::forward cannot be called from within Trainer::accumulate");
  const at::NoGradGuard no_grad;
  const std::uint64_t key = mesh.random_key;
  const auto next_key = c10::make_scope_exit([&] { mesh.random_key = subkey(key, -1); });
  std::vector<Arguments> all;
  // Microbatches run in groups, or the activations of all of them could pile up before a slow stage.
  constexpr std::int64_t kGroupSize = 64;
  for (std::int64_t first = 0; first < std::ssize(microbatches); first += kGroupSize) {
    const auto count = static_cast<int>(std::min(kGroupSize, std::ssize(microbatches) - first));
    const Schedule forward = forward_only(model.stages->schedule, count);
    mesh.random_key = key;
    for (Tensors& result : Executor(model, forward, nullptr, [&](auto at) { return microbatches[at]; }, first).run()) {
      all.push_back({std::move(result)});
    }
  }
  return all;
}

}  // namespace rankwise::runtime
