#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

#include "runtime/trainer/expectations.hpp"
#include "runtime/trainer/peak_memory.hpp"
#include "runtime/trainer/plain_gpt2.hpp"

namespace rankwise {
namespace {

using at::Tensor;
using gpt2::Config;

constexpr Config kSmall{.vocabulary = 61, .positions = 8, .width = 24, .heads = 4, .layers = 2, .dropout = 0};

Parallel<gpt2::Gpt2> make_model(const Config& config, const Mesh& mesh, const ShardOptions& options = {}) {
  at::manual_seed(0);
  return fully_shard(std::make_shared<gpt2::Gpt2>(config, mesh, options), mesh, options);
}

Tensor tokens(std::int64_t seed) { return sample(seed, {2, 8}).abs().mul(15).clamp_max(60).to(at::kLong); }

double step(const Parallel<gpt2::Gpt2>& model, Trainer& trainer, torch::optim::Optimizer& optimizer) {
  const double loss = trainer.accumulate([&](auto microbatch) {
    const Tensor batch = tokens((10 * trainer.steps()) + microbatch);
    return model(batch, batch.roll(1, 1));
  });
  trainer.clip_grad_norm(0.5);
  trainer.step(optimizer);
  return loss;
}

RANKWISE_TEST(Gpt2, TwentyStepsAreWithinRoundingOfAPlainModel, 4) {
  const Mesh mesh(join(), {{"fsdp", 2}, {"tp", 2}},
                  {.microbatches = 4, .blocks = 4, .sequence_parallel = true, .threads = 1});
  // A key's bias has a gradient of pure rounding, which Adam's usual epsilon would turn into whole steps.
  const auto options = torch::optim::AdamWOptions(1e-3).eps(1e-5);
  const auto model = make_model(kSmall, mesh);
  gpt2::PlainGpt2 plain(kSmall);
  for (const auto& [name, weight] : model.gather_weights()) {
    plain.named_parameters()[name].variable_data().copy_(weight);
  }
  torch::optim::AdamW optimizer(model.parameters(), options);
  torch::optim::AdamW of_plain(plain.parameters(), options);
  Trainer trainer(model);
  for (int i = 0; i < 20; ++i) {
    double reference = 0;
    of_plain.zero_grad();
    for (int microbatch = 0; microbatch < 4; ++microbatch) {
      const Tensor batch = tokens((10 * i) + microbatch);
      const Tensor loss = plain.forward(batch, batch.roll(1, 1)) / 4;
      loss.backward();
      reference += loss.item<double>();
    }
    EXPECT_GT(torch::nn::utils::clip_grad_norm_(plain.parameters(), 0.5), 0.5);
    of_plain.step();
    EXPECT_NEAR(step(model, trainer, optimizer), reference, 1e-5);
  }
  expect_close(model.gather_weights(), weights_of(plain), 1e-4);
}

RANKWISE_TEST(Gpt2, AShardedModelGivesOneOutputWithAndWithoutGradients, 2) {
  const Mesh mesh(join(), {{"fsdp", 2}}, {.threads = 1});
  for (const Precision& precision : {Precision{}, Precision{.parameters = at::kBFloat16}}) {
    const auto model = make_model(kSmall, mesh, {.precision = precision});
    torch::optim::AdamW optimizer(model.parameters());
    Trainer trainer(model);
    Tensor last;
    for (int i = 0; i < 100; ++i) {
      const Tensor batch = tokens(rank());
      const auto without_gradients = [&] {
        const at::NoGradGuard no_grad;
        return model(batch);
      };
      model->train(i % 2 == 0);
      const Tensor before = without_gradients();
      EXPECT_FALSE(last.defined() && same_bits(before, last));
      trainer.accumulate([&](auto) {
        const Tensor logits = model(batch);
        EXPECT_TRUE(same_bits(logits, before));
        EXPECT_TRUE(same_bits(without_gradients(), before));  // Between the forward pass and the backward.
        return logits.square().mean();
      });
      EXPECT_TRUE(same_bits(model(batch), before));
      {
        const c10::InferenceMode inference;
        EXPECT_TRUE(same_bits(model(batch), before));
      }
      trainer.step(optimizer);
      last = before;
    }
  }
}

RANKWISE_TEST(Gpt2, ARankOfFourHoldsAtMostTwoFifthsFromConstructionOn, 4) {
  const Group world = join();
  const auto peak_on = [](const Mesh& mesh) {
    return PeakMemory::installed().during([&] {
      const auto model = make_model({.vocabulary = 4000, .positions = 8, .width = 128, .heads = 4, .layers = 24}, mesh);
      torch::optim::AdamW optimizer(model.parameters());
      Trainer trainer(model);
      step(model, trainer, optimizer);
      step(model, trainer, optimizer);
    });
  };
  const std::int64_t sharded = peak_on(Mesh(world, {{"fsdp", 4}}, {.microbatches = 4, .threads = 1}));
  // Four float32 numbers for each parameter are the least that one rank could hold.
  const std::int64_t whole = std::int64_t{16} * ((24 * 12 * 128) + 4000) * 128;
  EXPECT_LE(sharded, whole * 2 / 5);
  EXPECT_GE(sharded, whole / 4);
}

}  // namespace
}  // namespace rankwise
