#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/optim/adamw.h>

#include "gpt2/model.hpp"
#include "runtime/trainer/expectations.hpp"
#include "runtime/trainer/peak_memory.hpp"

namespace rankwise {
namespace {

namespace nn = torch::nn;
using at::Tensor;
using runtime::Tensors;
using Kind = Action::Kind;

constexpr int kWidth = 12;

/// Passes on an activation, a skip connection, a mask, and an undefined tensor.
struct First : nn::Module {
  auto forward(const Tensor& x) {
    const Tensor y = linear(x).tanh();
    return std::tuple(y * y, y, x.gt(0), Tensor());
  }

  nn::Linear linear = register_module("linear", nn::Linear(kWidth, kWidth));
};

struct Middle : nn::Module {
  explicit Middle(double dropout) : rate(dropout) {}

  Tensors forward(const Tensor& x, const Tensor& skip, const Tensor& mask, const Tensor& none, const Tensor& gain) {
    is_training() ? void(level.lerp_(x.detach().abs().mean(), 0.1)) : void();
    const Tensor y = at::dropout(norm(linear(x.relu_() * gain)) * (rate > 0 ? level : gain), rate, is_training())
                         .masked_fill(mask, 0);
    return {(y + skip).t().contiguous().t(), skip, mask, none};
  }

  double rate;
  nn::Linear linear = register_module("linear", nn::Linear(nn::LinearOptions(kWidth, kWidth).bias(false)));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(kWidth));
  Tensor level = register_buffer("level", at::ones({}));  ///< Changed in place, and then saved for the backward pass.
  Tensor unused = register_parameter("unused", at::ones({3}));
};

/// The first, third and last layers share a weight.
struct Chain : nn::Module {
  explicit Chain(double dropout) {
    for (int i = 0; i < 3; ++i) {
      middle.push_back(register_module("middle" + std::to_string(i), std::make_shared<Middle>(dropout)));
    }
    middle[1]->linear->weight = first->linear->weight;
    middle[2]->linear->weight.requires_grad_(false);
  }

  [[nodiscard]] Tensor head(const Tensor& x) const { return (x + bias).mm(first->linear->weight); }

  Tensor forward(const Arguments& given) {
    Tensors x(4);
    std::tie(x[0], x[1], x[2], x[3]) = first->forward(given.positional[0]);
    for (const auto& layer : middle) {
      x = layer->forward(x[0].clone(), x[1], x[2], x[3], given.named.at("gain"));
    }
    return head(x[0]);
  }

  std::shared_ptr<First> first = register_module("first", std::make_shared<First>());
  std::vector<std::shared_ptr<Middle>> middle;
  std::shared_ptr<nn::Module> last = register_module("last", std::make_shared<nn::Module>());
  Tensor bias = last->register_parameter("bias", at::rand({kWidth}));
};

std::shared_ptr<Chain> make_chain(double dropout) {
  at::manual_seed(0);
  return std::make_shared<Chain>(dropout);
}

Pipeline pipeline_of(const Mesh& mesh, const PipelineOptions& options, double dropout = 0.2) {
  const auto net = make_chain(dropout);
  Pipeline pipeline(net, mesh, 5, options);
  pipeline.add(net->first);
  for (const auto& layer : net->middle) {
    pipeline.add(layer, {"gain"});
  }
  pipeline.add({net->last, net->first},
               [net](const Tensor& x, const Tensor&, const Tensor&, const Tensor&) { return net->head(x); });
  return pipeline;
}

Arguments microbatch_of(std::int64_t number) {
  const std::int64_t rows = 4 + (number % 3);
  return {{sample(number, {rows, kWidth})}, {{"gain", sample(number + 50, {})}, {"target", sample(7, {rows, kWidth})}}};
}

Tensor chain_loss(const Tensors& results, const Arguments& given) {
  return at::mse_loss(results[0], given.named.at("target"));
}

/// Returns the losses, norms, results, gradients and weights of three steps with evaluations.
Weights train_chain(const Mesh& mesh, const PipelineOptions& options,
                    std::optional<LossScaling> scaling = std::nullopt) {
  const Pipeline pipeline = pipeline_of(mesh, options);
  torch::optim::AdamW optimizer(pipeline.parameters(), 1e-2);
  Trainer trainer(pipeline, scaling);
  Weights all;
  while (trainer.steps() < 3) {
    const std::string step = std::to_string(trainer.steps());
    const Tensor reused = at::empty({});
    const auto arguments = [&](auto number) {
      Arguments given = microbatch_of((10 * trainer.steps()) + number);
      given.named["gain"] = reused.copy_(given.named["gain"]);
      return given;
    };
    const double loss = trainer.accumulate(arguments, chain_loss);
    all["loss and norm " + step] = at::tensor({loss, trainer.clip_grad_norm(0.1)}, at::kDouble);
    EXPECT_TRUE(trainer.step(optimizer));
    pipeline->train(trainer.steps() == 3);
    const auto results = pipeline.forward({microbatch_of(1), microbatch_of(2), microbatch_of(3)});
    all["results " + step] = merge_microbatches(results).positional.at(0);
    pipeline->train();
  }
  for (const auto& [name, gradient] : pipeline.gather_gradients()) {
    all["gradient of " + name] = gradient;
  }
  all.merge(pipeline.gather_weights());
  return all;
}

const MeshOptions kOptions{.microbatches = 6, .threads = 1};

RANKWISE_TEST(Pipeline, EveryScheduleHasTheBitsOfOneRank, 2, 4) {
  const Group world = join();
  const Weights reference = train_chain(alone(world, kOptions), {});
  const Mesh mesh(world, {{"pp", -1}}, kOptions);
  for (const auto& [name, schedule] : gpt2::kSchedules) {
    SCOPED_TRACE(name);
    expect_same_bits(train_chain(mesh, {.schedule = schedule}), reference);
    expect_same_bits(train_chain(alone(world, kOptions), {.schedule = schedule}), reference);
  }
  expect_same_bits(train_chain(mesh, {.costs = {9, 0, 0, 0, 1}, .sharding = {.bucket_bytes = 1}}), reference);
}

RANKWISE_TEST(Pipeline, ItComposesWithReplicasShardsAndLossScaling, 4) {
  const Group world = join();
  for (const bool reshards : {true, false}) {
    const ShardOptions sharding{.reshard_after_forward = reshards};
    const Weights reference = train_chain(alone(world, kOptions), {}, LossScaling{});
    for (const char* dimension : {"dp", "fsdp"}) {
      const Mesh mesh(world, {{dimension, 2}, {"pp", 2}}, kOptions);
      for (const auto& [name, schedule] : gpt2::kSchedules) {
        SCOPED_TRACE(name + " with " + dimension);
        expect_same_bits(train_chain(mesh, {.schedule = schedule, .sharding = sharding}, LossScaling{}), reference);
      }
    }
  }
}

// Stages 1 and 2 lie on one rank, and the last stage is back on the first.
RANKWISE_TEST(Pipeline, AScheduleOfTheUsersOwnRuns, 2) {
  const auto v_shaped = [](int /*ranks*/, int microbatches) {
    std::vector<std::vector<Action>> lists(2);
    for (int m = 0; m < microbatches; ++m) {
      lists[0].insert(lists[0].end(), {{Kind::kForward, 0, m},
                                       {Kind::kForward, 3, m},
                                       {Kind::kBackwardInput, 3, m},
                                       {Kind::kBackward, 0, m},
                                       {Kind::kBackwardWeight, 3, m}});
      lists[1].insert(
          lists[1].end(),
          {{Kind::kForward, 1, m}, {Kind::kForward, 2, m}, {Kind::kBackward, 2, m}, {Kind::kBackward, 1, m}});
    }
    return Schedule(lists);
  };
  const Group world = join();
  expect_same_bits(train_chain(Mesh(world, {{"pp", 2}}, kOptions), {.schedule = v_shaped}),
                   train_chain(alone(world, kOptions), {}));
}

RANKWISE_TEST(Pipeline, ItsGradientsAndResultsAreThoseOfThePlainModel, 3) {
  const Pipeline pipeline = pipeline_of(Mesh(join(), {{"pp", 3}}, kOptions), {.schedule = Schedule::zero_bubble}, 0);
  const auto plain = make_chain(0);
  plain->eval();
  pipeline->eval();
  EXPECT_TRUE(same_bits(pipeline.forward({microbatch_of(0)})[0].positional[0], plain->forward(microbatch_of(0))));
  plain->train();
  pipeline->train();

  double reference = 0;
  for (int number = 0; number < 6; ++number) {
    const Tensor loss = chain_loss({plain->forward(microbatch_of(number))}, microbatch_of(number)) / 6;
    loss.backward();
    reference += loss.item<double>();
  }
  EXPECT_NEAR(Trainer(pipeline).accumulate(microbatch_of, chain_loss), reference, 1e-6 * reference);
  expect_close(pipeline.gather_gradients(), gradients_of(*plain), 1e-5);
}

RANKWISE_TEST(Pipeline, WithNoTiesItHasTheBitsOfTheModelThatIsNoPipeline, 2) {
  const Group world = join();
  const auto make = [] {
    at::manual_seed(0);
    return nn::Sequential(nn::Linear(kWidth, 20), nn::Dropout(0.3), nn::ReLU(nn::ReLUOptions(true)),
                          nn::Linear(20, kWidth), nn::Dropout(0.3));
  };
  const auto whole = replicate(make(), alone(world, kOptions));
  const double reference = Trainer(whole).accumulate(
      [&](auto number) { return chain_loss({whole(microbatch_of(number).positional[0])}, microbatch_of(number)); });

  const nn::Sequential model = make();
  Pipeline pipeline(model.ptr(), Mesh(world, {{"pp", 2}}, kOptions), 5);
  for (nn::AnyModule& layer : *model.ptr()) {
    pipeline.add({layer.ptr()}, [&layer](const Tensor& x) { return layer.forward(x); });
  }
  EXPECT_EQ(Trainer(pipeline).accumulate(microbatch_of, chain_loss), reference);
  expect_same_bits(pipeline.gather_gradients(), whole.gather_gradients());
}

RANKWISE_TEST(Pipeline, ALongEvaluationKeepsItsOrderAndDrawsAnewForEachMicrobatch, 2) {
  const Group world = join();
  const std::vector<Arguments> all(130, microbatch_of(0));
  const auto results = pipeline_of(Mesh(world, {{"pp", 2}}, kOptions), {}).forward(all);
  const auto reference = pipeline_of(alone(world, kOptions), {}).forward(all);
  ASSERT_EQ(results.size(), 130);
  EXPECT_TRUE(same_bits(merge_microbatches(results).positional[0], merge_microbatches(reference).positional[0]));
  EXPECT_FALSE(same_bits(results[0].positional[0], results[64].positional[0]));
}

RANKWISE_TEST(Pipeline, ActivationMemoryGrowsWithTheMicrobatchesOnlyUnderGpipe, 2) {
  const Group world = join();
  const auto peak = [&](const std::string& schedule, int microbatches) {
    const Mesh mesh(world, {{"pp", 2}}, {.microbatches = microbatches, .blocks = 1, .threads = 1});
    // The weights are small beside the activations, since their sum does keep log2(microbatches) copies.
    const gpt2::Config config{.vocabulary = 16, .positions = 16, .width = 8, .heads = 1, .layers = 2};
    const Pipeline pipeline = gpt2::make_pipeline(config, mesh, {.schedule = gpt2::kSchedules.at(schedule)});
    const Tensor tokens = at::zeros({64, 16}, at::kLong);
    return static_cast<double>(PeakMemory::installed().during(
        [&] { Trainer(pipeline).accumulate([&](auto) { return Arguments{{tokens}, {{"targets", tokens}}}; }); }));
  };
  for (const char* schedule : {"1f1b", "interleaved", "zero-bubble"}) {
    const double few = peak(schedule, 4);
    EXPECT_LT(peak(schedule, 32), 1.15 * few) << schedule;
  }
  const double few = peak("gpipe", 4);
  EXPECT_GT(peak("gpipe", 32), 5 * few);
}

RANKWISE_TEST(Pipeline, ARankThatAddsLayersAsItMakesThemHoldsOnlyItsOwn, 4) {
  const Mesh mesh(join(), {{"pp", 4}}, kOptions);
  const auto model = std::make_shared<nn::Module>();
  Pipeline pipeline(model, mesh, 16);
  const std::int64_t peak = PeakMemory::installed().during([&] {
    for (int i = 0; i < 16; ++i) {
      pipeline.add(model->register_module(std::to_string(i), nn::Linear(256, 256)));
    }
  });
  EXPECT_EQ(pipeline.stage_of(15), 3);
  EXPECT_EQ(pipeline.parameters().size(), 8);
  EXPECT_LE(peak, 5 * 4 * 257 * 256);
  EXPECT_EQ(pipeline.gather_weights().size(), 32);
}

RANKWISE_TEST(Pipeline, WhatCannotWorkIsRefusedOnEveryRank, 2) {
  const Mesh mesh(join(), {{"pp", 2}}, kOptions);
  const auto make = [&](int layers, const PipelineOptions& options = {}) {
    return [=] { Pipeline(make_chain(0), mesh, layers, options); };
  };
  EXPECT_THAT(make(1), Refuses("expected from 2 to 1024 layers, got 1 .mesh: pp=2"));
  EXPECT_THAT(make(2, {.costs = {1, -1}}), Refuses("expected 2 finite costs"));
  EXPECT_THAT(make(2, {.schedule = [](int, int) { return Schedule::gpipe(2, 5); }}), Refuses("expected 2 and 6"));
  EXPECT_THAT(make(2, {.schedule = rank() == 0 ? Schedule::gpipe : Schedule::zero_bubble}), Refuses("ranks disagree"));
  const auto stuck = [](int, int) { return Schedule({{{Kind::kBackward}, {Kind::kForward}}}); };
  EXPECT_THAT(make(2, {.schedule = stuck}), Refuses("would deadlock"));
  EXPECT_THAT([&] { Trainer(replicate(nn::Linear(2, 2), mesh)); }, Refuses("no Pipeline, so pp must be 1"));

  const auto net = make_chain(0);
  Pipeline pipeline(net, mesh, 2);
  pipeline.add(net->first);
  EXPECT_THAT([&] { Trainer{pipeline}; }, Refuses("has 1 of its 2 layers"));
  pipeline.add(net->middle[0]);
  EXPECT_THAT([&] { pipeline.add(net->middle[2]); }, Refuses("has all of its 2 layers"));
  EXPECT_THAT([&] { Trainer{pipeline}; }, Refuses("last.bias belongs to no layer"));

  const Pipeline changed = pipeline_of(mesh, {});
  const auto initialise = [&] {
    const at::NoGradGuard no_grad;
    changed->named_parameters()["last.bias"].normal_();
  };
  initialise();
  EXPECT_THAT([&] { Trainer(changed).accumulate(microbatch_of, chain_loss); }, Refuses("last.bias was changed"));
}

// At some layouts these layers would seem to work, and give other results.
RANKWISE_TEST(Pipeline, WhatALayerMayNotDoIsRefusedOnOneRankToo, 1) {
  const Mesh mesh(join(), {}, kOptions);
  using Body = std::function<Tensor(nn::Linear&, const Tensor& x, const Tensor& gain)>;
  const auto step = [&](const Body& body, const std::vector<std::string>& named = {"gain"}, bool shares = false) {
    return [=] {
      const auto model = std::make_shared<nn::Module>();
      nn::Linear linear = model->register_module("linear", nn::Linear(kWidth, kWidth));
      nn::BatchNorm1d norm = model->register_module("norm", nn::BatchNorm1d(kWidth));
      Pipeline pipeline(model, mesh, shares ? 3 : 2);
      pipeline.add({linear.ptr(), norm.ptr()}, [&](const Tensor& x) { return norm(linear(x)); });
      shares ? pipeline.add(norm) : void();
      pipeline.add({}, [&](const Tensor& x, const Tensor& gain) { return body(linear, x, gain); }, named);
      Trainer(pipeline).accumulate(microbatch_of);
    };
  };
  const Body correct = [](auto&, const Tensor& x, const Tensor& gain) { return (x * gain).sum(); };
  EXPECT_NO_THROW(step(correct)());
  EXPECT_THAT(step(correct, {"gian"}), Refuses("layer 1 takes \"gian\", which is not among"));
  EXPECT_THAT(step(correct, {}),
              Refuses("layer 1 cannot be called with the 1 tensors of the layer before and 0 named"));
  EXPECT_THAT(step(correct, {"gain"}, true), Refuses("share a buffer"));
  EXPECT_THAT(step([](auto& linear, auto& x, auto&) { return linear(x).sum(); }), Refuses("list every module"));
  EXPECT_THAT(step([](auto&, auto& x, auto& gain) { return (x * gain.mul_(2)).sum(); }), Refuses("changed in place"));
  EXPECT_THAT(step([](auto&, auto& x, auto&) { return x; }), Refuses("must be one floating-point number"));
}

}  // namespace
}  // namespace rankwise
