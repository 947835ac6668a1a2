#pragma once

#include <set>

#include "rankwise/pipeline.hpp"
#include "runtime/trainer/wrapper.hpp"

namespace rankwise::parallel {

/// A Pipeline's layers, and where they lie. Every rank knows all of them.
struct Stages {
  struct Layer {
    std::shared_ptr<Wrapper> holder;  ///< Of a module whose children are the layer's.
    std::vector<std::string> named;
    std::function<std::optional<Tensors>(const Tensors&)> forward;
    std::vector<std::shared_ptr<Bucket>> buckets;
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
  std::vector<std::shared_ptr<Unit>> units{};  ///< An empty one for each stage, as the outermost call.
  std::unordered_map<const Bucket*, std::vector<int>>
      bucket_ranks{};  ///< Those that have it, from the first user's on.
  std::unordered_map<const c10::TensorImpl*, std::set<int>> buffer_layers{};
  bool is_cut_short = false;  ///< By an exception, which has left messages on their way.
};

}  // namespace rankwise::parallel
