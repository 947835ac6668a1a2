// GPT-2 with nothing of Rankwise in it, under the names of the example.
#pragma once

#include "gpt2/model.hpp"

namespace gpt2 {

class PlainGpt2 : public nn::Module {
 public:
  explicit PlainGpt2(const Config& config)
      : config_(config),
        wte_(register_module("wte", initialised(nn::Embedding(config.vocabulary, config.width)))),
        wpe_(register_module("wpe", initialised(nn::Embedding(config.positions, config.width)))) {
    const auto part = [](nn::Module& parent, const std::string& name) {
      return parent.register_module(name, std::make_shared<nn::Module>());
    };
    const auto linear = [&](nn::Module& parent, const char* name, int64_t in, int64_t out) {
      return nn::Linear(parent.register_module(name, initialised(nn::Linear(in * config.width, out * config.width))));
    };
    const auto list = part(*this, "h");
    for (int64_t i = 0; i < config.layers; ++i) {
      const auto block = part(*list, std::to_string(i));
      const auto attn = part(*block, "attn");
      const auto mlp = part(*block, "mlp");
      layers_.push_back({block->register_module("ln_1", layer_norm(config)), linear(*attn, "c_attn", 1, 3),
                         linear(*attn, "c_proj", 1, 1), block->register_module("ln_2", layer_norm(config)),
                         linear(*mlp, "c_fc", 1, 4), linear(*mlp, "c_proj", 4, 1)});
    }
    ln_f_ = register_module("ln_f", layer_norm(config));
  }

  Tensor forward(const Tensor& tokens, const Tensor& targets) {
    const auto drop = [&](const Tensor& x) { return at::dropout(x, config_.dropout, true); };
    const auto heads = [&](const Tensor& x) { return x.unflatten(-1, {config_.heads, -1}).transpose(1, 2); };
    Tensor x = drop(wte_(tokens) + wpe_(at::arange(tokens.size(1))));
    for (Layer& layer : layers_) {
      const auto qkv = layer.qkv(layer.ln_1(x)).chunk(3, -1);
      const Tensor mixed =
          at::scaled_dot_product_attention(heads(qkv[0]), heads(qkv[1]), heads(qkv[2]), {}, config_.dropout, true);
      x = x + drop(layer.out(mixed.transpose(1, 2).flatten(2)));
      x = x + drop(layer.down(at::gelu(layer.up(layer.ln_2(x)), "tanh")));
    }
    return at::cross_entropy_loss(at::linear(ln_f_(x), wte_->weight).flatten(0, 1), targets.flatten());
  }

 private:
  struct Layer {
    nn::LayerNorm ln_1;
    nn::Linear qkv;
    nn::Linear out;
    nn::LayerNorm ln_2;
    nn::Linear up;
    nn::Linear down;
  };

  Config config_;
  nn::Embedding wte_;
  nn::Embedding wpe_;
  std::vector<Layer> layers_;
  nn::LayerNorm ln_f_{nullptr};
};

}  // namespace gpt2
