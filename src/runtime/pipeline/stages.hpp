#pragma once

#include <set>

#include "rankwise/pipeline.hpp"
#include "runtime/data_parallel/buffer_changes.hpp"
#include "runtime/data_parallel/unit.hpp"
#include "runtime/pipeline/stage_bucket.hpp"

namespace rankwise::runtime {

/// A Pipeline's layers and the ranks that run them. Every rank has all of this.
struct Stages {
  struct Layer {
    std::shared_ptr<Wrapper> container;  ///< Wraps a module whose children are the layer's modules.
    std::vector<std::string> named;
    std::function<std::optional<Tensors>(const Tensors&)> forward;
    Buckets buckets;
  };

  [[nodiscard]] int rank_of(int layer) const { return schedule.rank_of(stage_of[layer]); }
  [[nodiscard]] std::vector<int> layers_on(int rank) const;
  [[nodiscard]] int owner_of(const at::Tensor& buffer) const;

  /// Throws unless all layers have been added, and have just the parameters of `model`.
  void require_complete(const Wrapper& model, std::string_view operation) const;

  Mesh mesh;
  Schedule schedule;
  std::vector<int> stage_of;
  ShardOptions sharding;
  std::vector<Layer> layers{};
  std::vector<std::shared_ptr<Unit>> units{};  ///< An empty unit for each stage, which serves as the outermost call.
  std::unordered_map<const Bucket*, StageBucket> stage_buckets{};
  std::unordered_map<const c10::TensorImpl*, std::set<int>> buffer_layers{};
  bool was_interrupted = false;  ///< Set if an exception has left messages in flight.
};

struct PipelineStep {
  std::function<Arguments(std::int64_t microbatch)> arguments;
  std::function<at::Tensor(const Tensors& results, const Arguments&)> loss;
  double loss_gradient;                   ///< The gradient with which each loss starts its backward pass.
  std::uint64_t key;                      ///< Seeds the step's random numbers.
  std::map<int, BufferChanges>& buffers;  ///< For each of this rank's layers.
};

// The next two run this rank's actions of the schedule.
/// Leaves the gradients with the buckets, whose step must have begun. The last stage's rank gets the losses.
Tensors train_pipeline(const Wrapper& model, const PipelineStep& step);

std::vector<Arguments> evaluate_pipeline(const Wrapper& model, const std::vector<Arguments>& microbatches);

}  // namespace rankwise::runtime
