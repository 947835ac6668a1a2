// GPT-2. The modules are ordinary LibTorch; only two constructors and make_pipeline know of the mesh.
#pragma once

#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/normalization.h>

#include <rankwise/pipeline.hpp>

namespace gpt2 {

namespace nn = torch::nn;
using rankwise::Parallel;
using rankwise::Style;
using torch::Tensor;

struct Config {
  int64_t vocabulary = 50257;
  int64_t positions = 1024;
  int64_t width = 768;
  int64_t heads = 12;
  int64_t layers = 6;
  double dropout = 0.1;
};

/// GPT-2's initial weights.
template <typename Layer>
Layer initialised(Layer layer) {
  const torch::NoGradGuard no_grad;
  for (const Tensor& parameter : layer->parameters()) {
    parameter.dim() > 1 ? parameter.normal_(0, 0.02) : parameter.zero_();
  }
  return layer;
}

struct Attention : nn::Module {
  explicit Attention(const Config& config)
      : head_size(config.width / config.heads),
        dropout(config.dropout),
        c_attn(register_module("c_attn", initialised(nn::Linear(config.width, 3 * config.width)))),
        c_proj(register_module("c_proj", initialised(nn::Linear(config.width, config.width)))) {}

  Tensor forward(const Tensor& x) {
    // The number of heads is left open, since tensor parallelism runs this on some of them at a time.
    const auto qkv = c_attn(x).unflatten(-1, {3, -1, head_size}).permute({2, 0, 3, 1, 4}).unbind();
    const Tensor mixed = at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, is_training() ? dropout : 0,
                                                          /*is_causal=*/true);
    return c_proj(mixed.transpose(1, 2).flatten(2));
  }

  int64_t head_size;
  double dropout;
  nn::Linear c_attn;
  nn::Linear c_proj;
};

struct Mlp : nn::Module {
  explicit Mlp(const Config& config)
      : c_fc(register_module("c_fc", initialised(nn::Linear(config.width, 4 * config.width)))),
        c_proj(register_module("c_proj", initialised(nn::Linear(4 * config.width, config.width)))) {}

  Tensor forward(const Tensor& x) { return c_proj(at::gelu(c_fc(x), "tanh")); }

  nn::Linear c_fc;
  nn::Linear c_proj;
};

inline nn::LayerNorm layer_norm(const Config& config) { return nn::LayerNorm(nn::LayerNormOptions({config.width})); }

struct Block : nn::Module {
  Block(const Config& config, const rankwise::Mesh& mesh)
      : ln_1(sequence_parallel(register_module("ln_1", layer_norm(config)), mesh)),
        attn(parallelize(register_module("attn", std::make_shared<Attention>(config)), mesh,
                         {{"c_attn", Style::by_heads(config.heads, 3)}, {"c_proj", Style::rowwise()}})),
        ln_2(sequence_parallel(register_module("ln_2", layer_norm(config)), mesh)),
        mlp(parallelize(register_module("mlp", std::make_shared<Mlp>(config)), mesh,
                        {{"c_fc", Style::columnwise()}, {"c_proj", Style::rowwise()}})),
        drop(sequence_parallel(register_module("drop", nn::Dropout(config.dropout)), mesh)) {}

  Tensor forward(Tensor x) {
    x = x + drop(attn(ln_1(x)));
    return x + drop(mlp(ln_2(x)));
  }

  Parallel<nn::LayerNormImpl> ln_1;
  Parallel<Attention> attn;
  Parallel<nn::LayerNormImpl> ln_2;
  Parallel<Mlp> mlp;
  Parallel<nn::DropoutImpl> drop;
};

struct Gpt2 : nn::Module {
  // Each part is sharded as soon as it is made, so no rank ever holds the whole model.
  Gpt2(const Config& config, const rankwise::Mesh& mesh, const rankwise::ShardOptions& sharding) {
    const auto table = [&](const std::string& name, int64_t rows) {
      const nn::Embedding embedding = register_module(name, initialised(nn::Embedding(rows, config.width)));
      return fully_shard(vocabulary_parallel(embedding, mesh), mesh, sharding);
    };
    wte = table("wte", config.vocabulary);
    wpe = table("wpe", config.positions);
    drop = sequence_parallel(register_module("drop", nn::Dropout(config.dropout)), mesh);
    const auto list = register_module("h", std::make_shared<nn::Module>());
    for (int64_t i = 0; i < config.layers; ++i) {
      const auto block = list->register_module(std::to_string(i), std::make_shared<Block>(config, mesh));
      blocks.push_back(fully_shard(block, mesh, sharding));
    }
    ln_f = sequence_parallel(register_module("ln_f", layer_norm(config)), mesh);
  }

  [[nodiscard]] Tensor embed(const Tensor& tokens) const {
    return drop(wte(tokens) + wpe(at::arange(tokens.size(1), tokens.options()).expand_as(tokens)));
  }

  /// The mean loss, or without targets the logits. The token table is the head as well.
  [[nodiscard]] Tensor predict(const Tensor& x, const Tensor& targets) const {
    return targets.defined() ? rankwise::cross_entropy(wte, ln_f(x), targets) : rankwise::logits(wte, ln_f(x));
  }

  Tensor forward(const Tensor& tokens, const Tensor& targets = {}) {
    Tensor x = embed(tokens);
    for (const Parallel<Block>& block : blocks) {
      x = block(x);
    }
    return predict(x, targets);
  }

  Parallel<nn::EmbeddingImpl> wte;
  Parallel<nn::EmbeddingImpl> wpe;
  Parallel<nn::DropoutImpl> drop;
  std::vector<Parallel<Block>> blocks;
  Parallel<nn::LayerNormImpl> ln_f;
};

/// The same model as a chain of layers, which takes the tokens and the named argument "targets".
inline rankwise::Pipeline make_pipeline(const Config& config, const rankwise::Mesh& mesh,
                                        rankwise::PipelineOptions options) {
  const auto model = std::make_shared<Gpt2>(config, mesh, options.sharding);
  // Multiply-adds for each token and feature.
  options.costs.assign(config.layers + 2, static_cast<double>(12 * config.width));
  options.costs.front() = 1;
  options.costs.back() = static_cast<double>(config.vocabulary);

  rankwise::Pipeline pipeline(model, mesh, static_cast<int>(options.costs.size()), options);
  pipeline.add({model->wte.ptr(), model->wpe.ptr(), model->drop.ptr()},
               [model](const Tensor& tokens) { return model->embed(tokens); });
  for (const Parallel<Block>& block : model->blocks) {
    pipeline.add(block);
  }
  pipeline.add({model->ln_f.ptr(), model->wte.ptr()},
               [model](const Tensor& x, const Tensor& targets) { return model->predict(x, targets); }, {"targets"});
  return pipeline;
}

inline const std::map<std::string, decltype(rankwise::PipelineOptions::schedule)> kSchedules{
    {"gpipe", rankwise::Schedule::gpipe},
    {"1f1b", rankwise::Schedule::one_f_one_b},
    {"interleaved",
     [](int ranks, int microbatches) { return rankwise::Schedule::interleaved(ranks, microbatches, 2); }},
    {"zero-bubble", rankwise::Schedule::zero_bubble}};

}  // namespace gpt2
