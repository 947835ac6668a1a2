#include <fmt/ranges.h>

#include "runtime/mesh/native_trace.hpp"
#include "runtime/pipeline/schedule/balance.hpp"
#include "runtime/pipeline/stages.hpp"

namespace rankwise {
namespace runtime {
namespace {

constexpr const char* kPipeline = "Pipeline";
constexpr int kMostLayers = 1024;

Schedule schedule_for(const PipelineOptions& options, const MeshContext& mesh) {
  const int ranks = mesh.pp->getSize();
  const auto local_microbatches = static_cast<int>(std::min<std::int64_t>(mesh.local_microbatches(), INT_MAX));
  // A user's schedule may not support the single rank that `rankwise check` runs as its reference.
  const bool is_default = !options.schedule || (ranks == 1 && native_trace() != nullptr);
  try {
    Schedule schedule =
        is_default ? Schedule::one_f_one_b(ranks, local_microbatches) : options.schedule(ranks, local_microbatches);
    mesh.refuse_if(schedule.ranks() != ranks || schedule.microbatches() != local_microbatches, kPipeline,
                   "the schedule has {} ranks and {} microbatches, expected {} and {}", schedule.ranks(),
                   schedule.microbatches(), ranks, local_microbatches);
    return schedule;
  } catch (const std::invalid_argument& error) {
    mesh.refuse(kPipeline, error.what());
  }
}

std::vector<double> costs_of(int layers, const PipelineOptions& options, const MeshContext& mesh) {
  mesh.refuse_if(layers < mesh.pp->getSize() || layers > kMostLayers, kPipeline,
                 "expected from {} to {} layers, got {}", mesh.pp->getSize(), kMostLayers, layers);
  const std::vector<double>& costs = options.costs;
  const auto is_cost = [](double cost) { return cost >= 0 && std::isfinite(cost); };
  mesh.refuse_if(!costs.empty() && (std::ssize(costs) != layers || !std::ranges::all_of(costs, is_cost)), kPipeline,
                 "expected {} finite costs that are not negative, got {}", layers, costs);
  return costs.empty() ? std::vector<double>(layers, 1) : costs;
}

/// Ranks that differ in their stages or schedule would wait for messages that never come.
void require_same_schedule(const Stages& stages, const MeshContext& mesh) {
  const std::string own =
      fmt::format("the layers' stages are {}, and the schedule is\n{}", stages.stage_of, stages.schedule.timeline());
  std::string failure;
  for (const Group& group : mesh.groups) {
    for (const std::string& other : all_gather(group, own)) {
      if (other != own) {
        failure = fmt::format("Pipeline: the ranks disagree. On one, {:.600}On another, {:.600}", own, other);
      }
    }
  }
  mesh.share_failure(failure);
}

std::shared_ptr<torch::nn::Module> container_of(const std::vector<std::shared_ptr<torch::nn::Module>>& modules,
                                                const Wrapper& model) {
  auto container = std::make_shared<torch::nn::Module>();
  const auto known = modules_of(model.module);
  for (size_t index = 0; const auto& module : modules) {
    TORCH_CHECK_VALUE(module && module != model.module, "Pipeline::add: a layer's module is null, or the whole model");
    const auto found = std::ranges::find(known, module, [](const auto& each) { return each.second; });
    // The name is only for error messages, and may not contain a dot.
    std::string name = found == known.end() ? std::to_string(index++) : found->first;
    std::ranges::replace(name, '.', '/');
    if (!container->named_children().contains(name)) {
      container->register_module(name, module);
    }
  }
  return container;
}

/// Leaves the memory of the newest layer's parameters on just the ranks that need it.
void place_newest_layer(Stages& stages, MeshContext& mesh) {
  const int index = static_cast<int>(stages.layers.size()) - 1;
  const int rank = stages.rank_of(index);
  Stages::Layer& layer = stages.layers.back();
  const std::vector<NamedParameter> parameters = parameters_of(*layer.container->module, mesh);
  layer.buckets = buckets_of(parameters);
  for (const std::shared_ptr<Bucket>& bucket : layer.buckets) {
    stages.stage_buckets.try_emplace(bucket.get(), bucket->flat).first->second.place_on(rank);
  }
  for (const NamedParameter& named : parameters) {
    named.parameter->layers[index] = rank;
    if (!named.parameter->initial_version) {
      named.parameter->record_initial_version();
    }
  }
  for (const at::Tensor& buffer : layer.container->module->buffers()) {
    stages.buffer_layers[buffer.unsafeGetTensorImpl()].insert(index);
  }
}

}  // namespace

std::vector<int> Stages::layers_on(int rank) const {
  std::vector<int> found;
  for (int layer = 0; layer < std::ssize(stage_of); ++layer) {
    if (rank_of(layer) == rank) {
      found.push_back(layer);
    }
  }
  return found;
}

int Stages::owner_of(const at::Tensor& buffer) const {
  const auto found = buffer_layers.find(buffer.unsafeGetTensorImpl());
  return found == buffer_layers.end() ? 0 : rank_of(*found->second.begin());
}

void Stages::require_complete(const Wrapper& model, std::string_view operation) const {
  MeshContext& context = *model.mesh;
  context.refuse_if(layers.size() != stage_of.size(), operation, "the pipeline has {} of its {} layers", layers.size(),
                    stage_of.size());
  std::set<const Parameter*> known;
  for (const NamedParameter& named : parameters_of(*model.module, context)) {
    context.refuse_if(named.parameter->layers.empty(), operation, "{} belongs to no layer of the pipeline", named.name);
    known.insert(named.parameter.get());
  }
  for (size_t index = 0; index < layers.size(); ++index) {
    for (const NamedParameter& named : parameters_of(*layers[index].container->module, context)) {
      context.refuse_if(!known.contains(named.parameter.get()), operation,
                        "{} of layer {} is no parameter of the model; register its module there", named.name, index);
    }
  }
}

}  // namespace runtime

using namespace runtime;

Pipeline::Pipeline(std::shared_ptr<torch::nn::Module> model, const Mesh& mesh, int layers,
                   const PipelineOptions& options) {
  TORCH_CHECK_VALUE(model, "Pipeline: the model is null");
  const auto& context = MeshContext::of(mesh);
  context->refuse_if(context->pp->getSize() > 1 && context->pp->supportsCoalescing(), "Pipeline",
                     "the backend along \"pp\" cannot send and receive at once unless the two are batched");
  Schedule schedule = schedule_for(options, *context);
  std::vector<int> stage_of = balanced_stages(costs_of(layers, options, *context), schedule.stages());
  auto stages = std::make_shared<Stages>(Stages{mesh, std::move(schedule), std::move(stage_of), options.sharding});
  std::generate_n(std::back_inserter(stages->units), stages->schedule.stages(),
                  [] { return std::make_shared<Unit>(); });
  require_same_schedule(*stages, *context);

  // Unlike other wrappers, a Pipeline moves nothing to the device, which may have room for only some of the layers.
  wrapper_ = wrapper_of(*model, *context);
  if (!wrapper_) {
    wrapper_ = std::make_shared<Wrapper>(Wrapper{std::move(model), context});
    context->wrappers[wrapper_->module.get()] = wrapper_;
  }
  context->refuse_if(wrapper_->stages != nullptr, "Pipeline", "the model already has a pipeline");
  wrapper_->stages = std::move(stages);
}

void Pipeline::add_layer(const std::vector<std::shared_ptr<torch::nn::Module>>& modules,
                         const std::vector<std::string>& named, Layer layer) {
  Stages& stages = *wrapper().stages;
  wrapper().mesh->refuse_if(stages.layers.size() == stages.stage_of.size(), "Pipeline::add",
                            "it has all of its {} layers", stages.layers.size());
  const AnyParallel container(container_of(modules, wrapper()), stages.mesh);
  make_unit(container.wrapper(), stages.sharding, "Pipeline::add");
  stages.layers.push_back({container.wrapper_, named, std::move(layer), {}});
  place_newest_layer(stages, *wrapper().mesh);
}

std::vector<Arguments> Pipeline::forward(const std::vector<Arguments>& microbatches) const {
  wrapper().stages->require_complete(wrapper(), "Pipeline::forward");
  return microbatches.empty() ? microbatches : evaluate_pipeline(wrapper(), microbatches);
}

torch::nn::Module* Pipeline::operator->() const { return wrapper().module.get(); }
const Schedule& Pipeline::schedule() const { return wrapper().stages->schedule; }
const Mesh& Pipeline::mesh() const { return wrapper().stages->mesh; }

int Pipeline::stage_of(int layer) const {
  const std::vector<int>& all = wrapper().stages->stage_of;
  TORCH_CHECK_INDEX(layer >= 0 && layer < std::ssize(all), "Pipeline: there is no layer ", layer, " among ",
                    all.size());
  return all[layer];
}

}  // namespace rankwise
