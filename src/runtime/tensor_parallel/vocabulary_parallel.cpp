#include "rankwise/parallel.hpp"
#include "runtime/backend/tensor_reduce.hpp"
#include "runtime/tensor_parallel/block_ops.hpp"
#include "runtime/wrapper/wrapper.hpp"

namespace rankwise {

using namespace runtime;

namespace {

void require_tokens(const at::Tensor& tokens, const Parameter& table, const char* operation, const MeshContext& mesh) {
  if (tokens.scalar_type() != at::kLong && tokens.scalar_type() != at::kInt) {
    mesh.refuse(operation, fmt::format("expected integer tokens, got {}", tokens.toString()));
  }
  const at::Tensor wrong = tokens.masked_select(tokens.lt(0).logical_or(tokens.ge(table.shape[0])));
  TORCH_CHECK_INDEX(wrong.numel() == 0, operation, ": token ", wrong[0].item<std::int64_t>(),
                    " is outside the vocabulary of ", table.shape[0]);
}

/// A table's gradient as a sparse tensor of the rows that were looked up, which is cheap to add to a tied head's.
at::Tensor rows_gradient(const at::Tensor& gradients, const at::Tensor& rows, const Sizes& shape) {
  const auto [distinct, places] = at::_unique(rows, true, true);
  const at::Tensor wide = gradients.to(widened(gradients.scalar_type()));
  const at::Tensor sums = at::embedding_dense_backward(wide, places, distinct.numel(), -1, false);
  return at::_sparse_coo_tensor_unsafe(distinct.unsqueeze(0), sums.to(gradients.scalar_type()), shape,
                                       gradients.options().layout(at::kSparse), true);
}

class EmbeddingRunner final : public BlockRunner {
 public:
  EmbeddingRunner(std::shared_ptr<Parameter> table, std::int64_t padding, const MeshContext& mesh)
      : table_(std::move(table)), padding_(padding), mesh_(mesh) {}

  Tensors run(const Tensors& inputs, const Forward& /*forward*/) override {
    const at::Tensor& tokens = inputs.front();
    table_->sync_with_original();
    require_tokens(tokens, *table_, "embedding", mesh_);
    if (mesh_.splits_sequence()) {
      require_splittable(tokens.size(-1), mesh_);
    }
    const Tensors blocks = c10::fmap(table_->blocks, [](const Block& block) { return block.tensor; });
    // Each token lies in one block, so this sum over ranks only adds zeros.
    const Tensors own = differentiable(blocks, [&] { return look_up(tokens.to(at::kLong), blocks); });
    return {sum_blocks(own, {}, mesh_.tp, sequence_of(mesh_))};
  }

 private:
  [[nodiscard]] ForwardResult look_up(const at::Tensor& tokens, const Tensors& blocks) const {
    const std::int64_t width = table_->shape[1];
    Sizes shape = tokens.sizes().vec();
    shape.push_back(width);
    const at::Tensor output = blocks.front().new_zeros(shape);
    Tensors saved;
    std::vector<Sizes> shapes;
    for (const Block& block : table_->blocks) {
      const std::int64_t first = table_->start_of(block);
      const at::Tensor rows = tokens.reshape(-1) - first;
      const at::Tensor here = rows.ge(0).logical_and(rows.lt(block.shape[0]));
      const at::Tensor places = here.nonzero().view(-1);
      output.view({-1, width}).index_add_(0, places, block.tensor.index_select(0, rows.index_select(0, places)));
      const at::Tensor trained = here.logical_and(rows.ne(padding_ - first)).nonzero().view(-1);
      saved.insert(saved.end(), {trained, rows.index_select(0, trained)});
      shapes.push_back(block.shape);
    }
    // A bucket accepts a sparse gradient, but most optimizers do not.
    const auto backward = [=, sparse = mesh_.is_training()](const Tensors& gradients, const Tensors& kept) {
      Tensors result;
      for (size_t i = 0; i < shapes.size(); ++i) {
        const at::Tensor own = gradients.front().reshape({-1, width}).index_select(0, kept[2 * i]);
        const at::Tensor gradient = rows_gradient(own, kept[(2 * i) + 1], shapes[i]);
        result.push_back(sparse ? gradient : gradient.to_dense());
      }
      return result;
    };
    return {{output}, backward, saved};
  }

  std::shared_ptr<Parameter> table_;
  std::int64_t padding_;
  const MeshContext& mesh_;
};

/// For each token, the log of the sum of this block's exponentiated logits, and its target's logit if that lies here.
/// `rows` are the targets, counted from this block. The logits are overwritten.
ForwardResult block_statistics(const at::Tensor& given, const at::Tensor& rows) {
  const at::Tensor here = rows.ge(0).logical_and(rows.lt(given.size(1))).unsqueeze(1);
  const at::Tensor places = rows.unsqueeze(1).mul(here);
  const at::Tensor logits = given.variable_data().to(widened(given.scalar_type()));
  const at::Tensor target = logits.gather(1, places).where(here, 0);
  const at::Tensor largest = logits.amax(1, true);
  const at::Tensor powers = logits.sub_(largest).exp_();
  const at::Tensor sum = powers.sum(1, true);

  const auto backward = [dtype = given.scalar_type()](const Tensors& gradients, const Tensors& saved) {
    const Tensors of = gradients.front().split(1, 1);
    return Tensors{saved[0].mul(of[0] / saved[1]).scatter_add_(1, saved[2], of[1].mul(saved[3])).to(dtype)};
  };
  return {{at::cat({sum.log() + largest, target}, 1)}, backward, {powers, sum, places, here}};
}

at::Tensor block_logits(const Tensors& inputs, std::int64_t /*first_row*/) {
  return at::linear(inputs[0], inputs[1], inputs.size() > 2 ? inputs[2] : at::Tensor());
}

using PerBlock = std::function<at::Tensor(const Tensors& inputs, std::int64_t first_row)>;

/// Gives `compute` each block's hidden states, weight and bias, and joins its results along their last dimension.
at::Tensor by_blocks(const Wrapper& wrapper, const at::Tensor& hidden, const Sizes& widths, const PerBlock& compute) {
  const MeshContext& mesh = *wrapper.mesh;
  const Head& head = *wrapper.head;
  require_batched(hidden, mesh);
  Tensors results;
  for (at::Tensor& whole : share_with_blocks(hidden, mesh.own_blocks(), mesh.tp, sequence_of(mesh))) {
    const Block& block = head.weight->blocks[results.size()];
    Tensors inputs{std::move(whole), block.tensor};
    if (head.bias) {
      inputs.push_back(head.bias->blocks[results.size()].tensor);
    }
    results.push_back(compute(inputs, head.weight->start_of(block)));
  }
  return join_blocks(results, -1, widths, mesh.tp);
}

Wrapper& head_of(const AnyParallel& head, const char* operation) {
  Wrapper& wrapper = Wrapper::of(head);
  wrapper.mesh->refuse_if(!wrapper.head, operation,
                          "the head must be a vocabulary-parallel Embedding, or a lone column-wise Linear");
  wrapper.head->weight->sync_with_original();
  return wrapper;
}

}  // namespace

Parallel<torch::nn::EmbeddingImpl> vocabulary_parallel(const torch::nn::Embedding& embedding, const Mesh& mesh) {
  constexpr const char* kOperation = "vocabulary_parallel";
  auto result = ParallelFactory::make(embedding.ptr(), mesh);
  Wrapper& wrapper = Wrapper::of(result);
  MeshContext& context = *wrapper.mesh;
  wrapper.require_unwrapped(kOperation);
  const auto& options = embedding->options;
  const auto table = Parameter::of(embedding->weight, context);
  context.refuse_if(options.max_norm() || options.scale_grad_by_freq(), kOperation,
                    "max_norm and scale_grad_by_freq are not supported");
  context.refuse_if(table->shape[0] < context.options.blocks, kOperation,
                    "the table has {} rows, which is fewer than blocks", table->shape[0]);
  context.refuse_if(table->cut ? table->cut != Cut{} : !table->blocks.front().bucket.expired(), kOperation,
                    "the table is tied to a weight that is already sharded, or cut in another way");
  table->cut ? void() : Parameter::split(table, {}, context);
  register_blocks(*wrapper.module, "weight", *table);
  wrapper.head = {table};
  wrapper.split = std::make_unique<EmbeddingRunner>(table, options.padding_idx().value_or(-1), context);
  return result;
}

at::Tensor logits(const AnyParallel& head, const at::Tensor& hidden) {
  Wrapper& wrapper = head_of(head, "logits");
  const auto body = [&](const Tensors& inputs) {
    return Tensors{by_blocks(wrapper, inputs[0], wrapper.head->weight->widths(), block_logits)};
  };
  return wrapper.call({hidden}, body).front();
}

at::Tensor cross_entropy(const AnyParallel& head, const at::Tensor& hidden, const at::Tensor& targets,
                         std::int64_t ignore_index) {
  Wrapper& wrapper = head_of(head, "cross_entropy");
  const MeshContext& mesh = *wrapper.mesh;
  const std::int64_t tokens = hidden.numel() / hidden.size(-1) * (mesh.splits_sequence() ? mesh.tp->getSize() : 1);
  mesh.refuse_if(targets.numel() != tokens, "cross_entropy",
                 "expected {} targets, one for each token of the whole sequence, got {}", tokens, targets.numel());
  const at::Tensor flat = targets.reshape(-1);
  const at::Tensor counted = flat.ne(ignore_index);
  require_tokens(flat.masked_select(counted), *wrapper.head->weight, "cross_entropy", mesh);

  const auto statistics = [&](Tensors inputs, std::int64_t first_row) {
    inputs[0] = inputs[0].view({tokens, hidden.size(-1)});
    const at::Tensor rows = flat.to(at::kLong) - first_row;
    const at::Tensor logits = block_logits(inputs, first_row);
    return differentiable({logits}, [&] { return block_statistics(logits, rows); }).front();
  };
  const auto body = [&](const Tensors& inputs) {
    const std::int64_t blocks = mesh.options.blocks;
    const at::Tensor all = by_blocks(wrapper, inputs[0], Sizes(blocks, 2), statistics).view({tokens, blocks, 2});
    const at::Tensor losses = all.select(2, 0).logsumexp(1) - all.select(2, 1).sum(1);
    return Tensors{losses.where(counted, 0).sum() / counted.sum()};
  };
  return wrapper.call({hidden}, body).front();
}

}  // namespace rankwise
