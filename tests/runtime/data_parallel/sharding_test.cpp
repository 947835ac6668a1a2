#include <torch/nn/init.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/optim/sgd.h>

#include "runtime/trainer/expectations.hpp"

namespace rankwise {
namespace {

namespace nn = torch::nn;
using at::Tensor;

struct Layer : nn::Module {
  explicit Layer(const Tensor& shared) : weight(register_parameter("weight", shared)) {}

  /// Keeps a tensor aside, and returns one that is a view of its parameter.
  std::tuple<Tensor, Tensor> forward(const Tensor& x, double factor) {
    const Tensor output = at::linear(x, weight, bias).mul(factor);
    aside = at::linear(output, weight).square().mean();
    return {output, bias.view({1, -1})};
  }

  Tensor weight;
  Tensor bias = register_parameter("bias", at::randn({20}));
  Tensor aside;
};

/// Two layers with one weight, of which the first is called twice. `wrap` makes each a callable.
template <typename Callable>
struct Tied : nn::Module {
  template <typename Wrap>
  explicit Tied(const Wrap& wrap) {
    at::manual_seed(0);
    const Tensor weight = at::randn({20, 20}) / 5;
    first = register_module("first", std::make_shared<Layer>(weight));
    second = register_module("second", std::make_shared<Layer>(weight));
    calls = {wrap(first), wrap(second)};
  }

  Tensor forward(Tensor x) {
    for (const int layer : {0, 1, 0}) {
      const auto [output, bias] = calls[layer](x, 0.5);
      x = output.tanh().add(bias).relu_();
    }
    return x.mean() + first->aside + second->aside;
  }

  std::shared_ptr<Layer> first;
  std::shared_ptr<Layer> second;
  std::vector<Callable> calls;
};

RANKWISE_TEST(FullyShard, TiedWeightsRepeatedCallsAndTensorsKeptAsideGetThePlainGradients, 3) {
  const Mesh mesh(join(), {{"fsdp", 3}});
  using Forward = std::function<std::tuple<Tensor, Tensor>(const Tensor&, double)>;
  Tied<Forward> plain([](const auto& layer) { return std::bind_front(&Layer::forward, layer); });
  for (int microbatch = 0; microbatch < 3; ++microbatch) {
    (plain.forward(sample(microbatch, {4, 20})) / 3).backward();
  }
  Weights reference = gradients_of(plain);
  reference.erase("second.weight");
  for (const bool reshards : {true, false}) {
    const auto shard = [&](const auto& layer) { return fully_shard(layer, mesh, {.reshard_after_forward = reshards}); };
    const auto model = shard(std::make_shared<Tied<Parallel<Layer>>>(shard));
    Trainer trainer(model);
    // In the second step, each call is prefetched.
    for (int step = 0; step < 2; ++step) {
      trainer.accumulate([&](auto microbatch) { return model(sample(microbatch, {4, 20})); });
      expect_close(model.gather_gradients(), reference, 1e-5);
    }
    EXPECT_EQ(model.parameters().size(), 3);
    EXPECT_LE(model->first->weight.numel(), 256);
    EXPECT_EQ(model->first->weight.dim(), 2);
  }
}

RANKWISE_TEST(FullyShard, RepeatedCallsAndASecondModelKeepTheirBitsInMixedPrecision, 2) {
  const Group world = join();
  const auto gradients_on = [](const Mesh& mesh) {
    const auto shard = [&](const auto& layer) {
      return fully_shard(layer, mesh, {.precision = {.parameters = at::kBFloat16}});
    };
    const auto model = shard(std::make_shared<Tied<Parallel<Layer>>>(shard));
    const auto teacher = shard(nn::Linear(20, 20));
    std::ranges::for_each(teacher.parameters(), [](const Tensor& each) { each.requires_grad_(false); });
    Trainer(model).accumulate([&](auto microbatch) { return model(teacher(sample(microbatch, {4, 20}))); });
    return model.gather_gradients();
  };
  const Mesh mesh(world, {{"fsdp", 2}}, {.threads = 1});
  expect_same_bits(gradients_on(mesh), gradients_on(alone(world, mesh.options())));
}

/// Two sharded layers, and no parameter of its own.
struct TwoLayers : nn::Module {
  explicit TwoLayers(const Mesh& mesh)
      : group(mesh.group("fsdp")),
        first(fully_shard(register_module("first", nn::Linear(4, 4)), mesh)),
        second(fully_shard(register_module("second", nn::Linear(4, 4)), mesh)) {}

  Tensor forward(const Tensor& x) {
    const Tensor hidden = first(x);
    calls_after_first = group->getSequenceNumberForGroup();
    first_is_whole = first->weight.size(1) == 4;
    return second(hidden).sum();
  }

  Group group;
  Parallel<nn::LinearImpl> first;
  Parallel<nn::LinearImpl> second;
  std::uint64_t calls_after_first = 0;
  bool first_is_whole = false;
};

RANKWISE_TEST(FullyShard, ALayerIsFreedAfterItsCallAndTheNextIsPrefetchedOnceItIsKnown, 2) {
  const Mesh mesh(join(), {{"fsdp", 2}});
  const auto model = fully_shard(std::make_shared<TwoLayers>(mesh), mesh);
  Trainer trainer(model);
  for (const std::uint64_t gathers : {1, 2}) {
    const auto before = mesh.group("fsdp")->getSequenceNumberForGroup();
    trainer.accumulate([&](auto) { return model(at::ones({4})); });
    EXPECT_EQ(model->calls_after_first - before, gathers);
    EXPECT_FALSE(model->first_is_whole);
  }
}

RANKWISE_TEST(Replicate, BucketsAreSentDuringTheLastBackwardPassAndNoEarlier, 2) {
  const Mesh mesh(join(), {{"dp", 2}}, {.microbatches = 4});
  const auto model = replicate(nn::Sequential(nn::Linear(4, 4), nn::Linear(4, 4)), mesh, {.bucket_bytes = 1});
  const auto before = mesh.group("dp")->getSequenceNumberForGroup();
  std::vector<std::uint64_t> sent;
  Trainer(model).accumulate([&](auto) {
    const Tensor x = at::ones({4}).requires_grad_();
    x.register_hook([&](const Tensor&) { sent.push_back(mesh.group("dp")->getSequenceNumberForGroup() - before); });
    return model(x).sum();
  });
  EXPECT_THAT(sent, testing::ElementsAre(0U, testing::Ge(2U)));
}

RANKWISE_TEST(FullyShard, WhatWouldWorkOnlyAtSomeLayoutsIsRefused, 2) {
  const Mesh mesh(join(), {{"fsdp", 2}});
  const nn::Sequential layers(nn::Linear(4, 4), nn::Linear(4, 4));
  nn::LinearImpl& first = layers.ptr()->at<nn::LinearImpl>(0);
  nn::LinearImpl& second = layers.ptr()->at<nn::LinearImpl>(1);
  second.weight.set_data(first.weight);
  EXPECT_THAT([&] { return fully_shard(layers, mesh); }, Refuses("share their memory"));

  second.weight = first.weight;
  const auto model = fully_shard(layers, mesh);
  EXPECT_EQ(model.gather_weights().size(), 3);
  Trainer trainer(model);
  const auto loss = [&](auto) { return model(at::ones({4})).sum(); };
  const Weights weights = model.gather_weights();
  nn::init::normal_(first.weight);
  EXPECT_THAT([&] { trainer.accumulate(loss); }, Refuses("0.weight was changed after it was split or sharded"));
  model.load_weights(weights);
  trainer.accumulate(loss);
  torch::optim::SGD foreign({at::ones({1}).requires_grad_()}, 0.1);
  EXPECT_THAT([&] { trainer.step(foreign); }, Refuses("nothing would reduce"));

  const nn::Linear inner(4, 4);
  const auto wrapped = fully_shard(inner, mesh);
  EXPECT_THAT([&] { return fully_shard(nn::Sequential(inner), mesh); }, Refuses("not their wrappers"));
}

}  // namespace
}  // namespace rankwise
