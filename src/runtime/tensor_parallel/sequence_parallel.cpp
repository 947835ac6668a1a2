#include "rankwise/parallel.hpp"
#include "runtime/backend/partial_sum.hpp"
#include "runtime/tensor_parallel/block_ops.hpp"
#include "runtime/tensor_parallel/blockwise.hpp"

namespace rankwise {
namespace runtime {
namespace {

constexpr const char* kSequenceParallel = "sequence_parallel";

/// When the sequence is not split, every rank runs all of its blocks, so both modes sum by the same tree.
class SequenceRunner final : public BlockRunner {
 public:
  explicit SequenceRunner(const Wrapper& wrapper)
      : module_(wrapper.module), mesh_(*wrapper.mesh), shared_(claim_uncut(*module_, mesh_)) {}

  Tensors run(const Tensors& inputs, const Forward& forward) override {
    const std::int64_t length = length_of(inputs);
    const bool is_split = mesh_.splits_sequence();
    const Group& group = is_split ? mesh_.tp : mesh_.self_group;
    require_splittable(length * group->getSize(), mesh_);
    if (!validated_) {
      validate(inputs, forward);
    }
    const Sizes widths = even_split(length, mesh_.options.blocks / group->getSize());
    std::vector<Tensors> given(widths.size());
    for (const at::Tensor& input : inputs) {
      for (size_t index = 0; at::Tensor& block : cut_blocks(input, kSequenceDim, widths, mesh_.self_group)) {
        given[index++].push_back(std::move(block));
      }
    }
    std::vector<Tensors> results;
    for_each_block(is_split ? mesh_.first_block() : 0, std::ssize(widths), tensors_of(shared_), group, mesh_,
                   [&](std::int64_t index) { results.push_back(forward(given[index])); });
    Tensors outputs;
    for (size_t slot = 0; slot < results.front().size(); ++slot) {
      const Tensors blocks = c10::fmap(results, [&](const Tensors& each) { return each.at(slot); });
      outputs.push_back(join_blocks(blocks, kSequenceDim, widths, mesh_.self_group));
    }
    return outputs;
  }

 private:
  [[nodiscard]] std::int64_t length_of(const Tensors& inputs) const {
    const auto fits = [&](const at::Tensor& input) {
      return input.defined() && input.dim() >= 2 && input.size(kSequenceDim) == inputs.front().size(kSequenceDim);
    };
    mesh_.refuse_if(inputs.empty() || !std::ranges::all_of(inputs, fits), kSequenceParallel,
                    "every tensor argument must be [..., sequence, features], with one sequence length");
    require_batched(inputs.front(), mesh_);
    return inputs.front().size(kSequenceDim);
  }

  /// Rejects a module that mixes tokens. It would give the same wrong result at every layout, which no check could see.
  void validate(const Tensors& inputs, const Forward& forward) {
    run_trial(module_, false, mesh_, [&] {
      Tensors other = inputs;
      Tensors both;
      for (at::Tensor& input : other) {
        const at::Tensor own = std::exchange(input, input.is_floating_point() ? at::randn_like(input) + 1 : input);
        both.push_back(at::cat({own, input}, kSequenceDim));
      }
      const Tensors together = forward(both);
      const Tensors apart = forward(other);
      const std::int64_t length = inputs.front().size(kSequenceDim);
      for (size_t slot = 0; slot < apart.size(); ++slot) {
        if (apart[slot].dim() < 2 || together[slot].size(kSequenceDim) != 2 * length ||
            !is_close(apart[slot], together[slot].narrow(kSequenceDim, length, length))) {
          mesh_.refuse(kSequenceParallel, fmt::format("{} does not treat each token alone", module_->name()));
        }
      }
    });
    validated_ = true;
  }

  std::shared_ptr<torch::nn::Module> module_;
  MeshContext& mesh_;
  std::vector<std::shared_ptr<Parameter>> shared_;
  bool validated_ = false;
};

}  // namespace

void sequence_parallel(const AnyParallel& module) {
  Wrapper& wrapper = Wrapper::of(module);
  wrapper.require_unwrapped(kSequenceParallel);
  wrapper.split = std::make_unique<SequenceRunner>(wrapper);
}

}  // namespace runtime

at::Tensor split_sequence(const at::Tensor& whole, const Mesh& mesh) {
  return runtime::split_sequence(whole, *runtime::MeshContext::of(mesh));
}

at::Tensor gather_sequence(const at::Tensor& part, const Mesh& mesh) {
  return runtime::gather_sequence(part, *runtime::MeshContext::of(mesh));
}

}  // namespace rankwise
