// The parts of a pipeline that need no second rank: microbatches, and a layer's backward pass.
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/normalization.h>

#include <set>

#include "runtime/pipeline/backward.hpp"
#include "runtime/trainer/expectations.hpp"

namespace rankwise {
namespace {

namespace nn = torch::nn;
using at::Tensor;
using runtime::Backward;
using runtime::Tensors;

constexpr int kRepeats = 100;

struct Mlp : nn::Module {
  Tensors forward(const Tensors& x) { return {down(up(x[0]).relu())}; }

  nn::Linear up = register_module("up", nn::Linear(16, 32));
  nn::Linear down = register_module("down", nn::Linear(32, 16));
};

/// Computes both gradients, whichever are asked for.
struct Scaled : torch::autograd::Function<Scaled> {
  static inline int backward_calls = 0;

  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x, const Tensor& scale) {
    context->save_for_backward({x, scale});
    return x * scale;
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    ++backward_calls;
    const Tensors saved = context->get_saved_variables();
    return {gradients[0] * saved[1], (gradients[0] * saved[0]).sum(0)};
  }
};

/// Takes two activations, one that it leaves unused and a mask. Its weights are used several times and in several ways.
struct Tangled : nn::Module {
  Tensors forward(const Tensors& x) {
    Tensor y = x[0];
    for (int i = 0; i < 3; ++i) {
      y = Scaled::apply(norm(linear(y).relu_() + x[1]), scale) * scale.exp() + y * scale;
      y.register_hook([](const Tensor& gradient) { return gradient * 0.7; });
    }
    y = y.clone();
    y.narrow(1, 0, 4).mul_(scale.narrow(0, 0, 4));
    y = conv(y.masked_fill(x[3], 0).unsqueeze(1)).squeeze(1);
    return {y, x[1], linear->weight.square().sum(), y.argmax(1), y.mm(linear->weight)};
  }

  nn::Linear linear = register_module("linear", nn::Linear(16, 16));
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({16})));
  nn::Conv1d conv = register_module("conv", nn::Conv1d(nn::Conv1dOptions(1, 1, 3).padding(1)));
  Tensor scale = register_parameter("scale", at::rand({16}));
};

Tensors inputs_of(int seed) {
  return {sample(seed, {8, 16}), sample(seed + 1000, {8, 16}), sample(0, {2}), sample(seed + 2000, {8, 16}).gt(1)};
}

Tensors gradients_for(const Tensors& outputs) {
  Tensors gradients;
  for (const Tensor& output : outputs) {
    gradients.push_back(output.requires_grad() ? sample(std::ssize(gradients), output.sizes()) : Tensor());
  }
  return gradients;
}

Weights named(const Tensors& input_gradients, int iteration) {
  Weights all;
  for (size_t i = 0; i < input_gradients.size(); ++i) {
    if (input_gradients[i].defined()) {
      all[std::to_string(iteration) + "/" + std::to_string(i)] = input_gradients[i];
    }
  }
  return all;
}

template <typename Model>
Weights by_plain_autograd(Model& model, int seed, int iterations) {
  model.zero_grad();
  Weights all;
  for (int i = 0; i < iterations; ++i) {
    Tensors inputs = inputs_of(seed + i);
    std::ranges::for_each(inputs, [](Tensor& input) { input.requires_grad_(input.is_floating_point()); });
    Tensors outputs = model.forward(inputs);
    Tensors gradients = gradients_for(outputs);
    std::erase_if(outputs, [](const Tensor& output) { return !output.requires_grad(); });
    std::erase_if(gradients, [](const Tensor& gradient) { return !gradient.defined(); });
    torch::autograd::backward(outputs, gradients);
    std::ranges::for_each(inputs, [](Tensor& input) { input = input.grad(); });
    all.merge(named(inputs, i));
  }
  all.merge(gradients_of(model));
  return all;
}

template <typename Model>
Tensors forward_for(Backward& backward, Model& model, int seed) {
  const Tensors inputs = inputs_of(seed);
  std::ranges::for_each(inputs, [&](const Tensor& input) { backward.add_input(input, input.is_floating_point()); });
  const Tensors outputs = model.forward(inputs);
  backward.set_outputs(outputs);
  return gradients_for(outputs);
}

/// All weight parts come after all input parts.
template <typename Model>
Weights as_a_stage(Model& model, int seed, int iterations, bool splits) {
  model.zero_grad();
  Weights all;
  std::vector<Backward> passes(iterations);
  for (int i = 0; i < iterations; ++i) {
    const Tensors gradients = forward_for(passes[i], model, seed + i);
    all.merge(named(splits ? passes[i].input_part(gradients) : passes[i].whole(gradients), i));
  }
  if (splits) {
    EXPECT_THAT(gradients_of(model), testing::IsEmpty());
    std::ranges::for_each(passes, [](Backward& pass) { pass.weight_part(); });
  }
  all.merge(gradients_of(model));
  return all;
}

void expect_the_gradients_of_plain_autograd(int iterations, bool splits) {
  at::set_num_threads(1);
  for (int seed = 0; seed < kRepeats; ++seed) {
    at::manual_seed(seed);
    Mlp mlp;
    expect_same_bits(as_a_stage(mlp, seed, iterations, splits), by_plain_autograd(mlp, seed, iterations));
    Tangled tangled;
    expect_same_bits(as_a_stage(tangled, seed, iterations, splits), by_plain_autograd(tangled, seed, iterations));
  }
}

TEST(StageBackward, WholeHasTheGradientsOfPlainAutograd) { expect_the_gradients_of_plain_autograd(1, false); }
TEST(StageBackward, SplitHasTheGradientsOfPlainAutograd) { expect_the_gradients_of_plain_autograd(1, true); }
TEST(StageBackward, SplitOverTenIterationsHasThemToo) { expect_the_gradients_of_plain_autograd(10, true); }

std::multiset<std::string> operators_of(const std::function<void()>& body) {
  static std::multiset<std::string> seen;
  const auto handle = at::addThreadLocalCallback(
      at::RecordFunctionCallback([](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
        seen.insert(call.name());
        return nullptr;
      }));
  body();
  at::removeCallback(handle);
  return std::exchange(seen, {});
}

TEST(StageBackward, TheWeightPartRepeatsNothing) {
  Mlp mlp;
  Backward backward;
  const Tensors gradients = forward_for(backward, mlp, 0);
  const auto first = operators_of([&] { backward.input_part(gradients); });
  const auto second = operators_of([&] { backward.weight_part(); });
  EXPECT_EQ(std::pair(first.count("aten::mm"), second.count("aten::mm")), std::pair(2UL, 2UL));
  EXPECT_EQ(std::pair(first.count("ReluBackward0"), second.count("ReluBackward0")), std::pair(1UL, 0UL));

  Tangled tangled;
  Scaled::backward_calls = 0;
  as_a_stage(tangled, 0, 1, true);
  EXPECT_EQ(Scaled::backward_calls, 3);
}

TEST(StageBackward, TheInputPartFreesWhatOnlyItNeeds) {
  const Tensor weight = at::ones({16}).requires_grad_();
  Backward backward;
  const Tensor input = sample(0, {8, 16});
  backward.add_input(input, true);
  Tensor saved = (input * weight).tanh();
  const auto storage = saved.storage().getWeakStorageImpl();
  backward.set_outputs({std::exchange(saved, {}).sin()});
  EXPECT_FALSE(storage.expired());
  backward.input_part({at::ones({8, 16})});
  EXPECT_TRUE(storage.expired());
}

const ChunkSpec kSpec{{0, ChunkSpec::kReplicate, 1}, {{"scale", ChunkSpec::kReplicate}, {"shift", -1}}};

Arguments batch_of(int seed, std::int64_t size) {
  return {{sample(seed, {size, 16}), sample(1, {16, 16}), sample(seed + 1, {16, size})},
          {{"scale", sample(2, {})}, {"shift", sample(seed + 2, {16, size})}, {"ids", at::arange(size)}, {"none", {}}}};
}

TEST(Microbatches, SplittingAndMergingReturnsTheInput) {
  for (int seed = 0; seed < kRepeats; ++seed) {
    const int count = 1 + (seed % 7);
    const Arguments batch = batch_of(seed, 7 + (seed % 10));
    const std::vector<Arguments> parts = split_microbatches(batch, count, kSpec);
    ASSERT_EQ(parts.size(), count);
    EXPECT_EQ(parts.front().positional[2].size(1), (batch.positional[2].size(1) + count - 1) / count);
    EXPECT_EQ(parts.back().named.at("ids").size(0), batch.positional[0].size(0) / count);
    EXPECT_TRUE(parts.back().positional[1].is_same(batch.positional[1]));
    const Arguments merged = merge_microbatches(parts, kSpec);
    EXPECT_TRUE(std::ranges::equal(merged.positional, batch.positional, same_bits));
    EXPECT_FALSE(merged.named.at("none").defined());
    for (const char* name : {"scale", "shift", "ids"}) {
      EXPECT_TRUE(same_bits(merged.named.at(name), batch.named.at(name))) << name;
    }
  }
}

TEST(Microbatches, TheChunkedModelIsWithinRoundingOfTheWholeBatch) {
  for (int seed = 0; seed < kRepeats; ++seed) {
    at::manual_seed(seed);
    Mlp mlp;
    const auto model = [&](const Arguments& given) {
      const Tensors& x = given.positional;
      return mlp.forward({(x[0].mm(x[1]) + x[2].t() + given.named.at("shift").t()) * given.named.at("scale")});
    };
    const Arguments batch = batch_of(seed, 50);
    const auto parts = split_microbatches(batch, 3 + (seed % 5), kSpec);
    const auto results = c10::fmap(parts, [&](const Arguments& part) { return Arguments{model(part)}; });
    expect_close({{"output", merge_microbatches(results).positional[0]}}, {{"output", model(batch)[0]}}, 1e-6);
  }
}

TEST(Microbatches, WhatCannotBeSplitOrMergedIsRefused) {
  const auto split = [](const Arguments& batch, int count, const ChunkSpec& spec = {}) {
    return [=] { return split_microbatches(batch, count, spec); };
  };
  const Tensor six = at::ones({6, 2});
  EXPECT_THAT(split({{six}}, 0), Refuses("got 0"));
  EXPECT_THAT(split({{six}}, 7), Refuses("argument 0 has size 6 in dimension 0, which cannot make 7"));
  EXPECT_THAT(split({{six}, {{"s", at::ones({})}}}, 2), Refuses("argument \"s\" has shape .., so no dimension 0"));
  EXPECT_THAT(split({{six, at::ones({7})}}, 2), Refuses("argument 0 has size 6 and argument 1 has 7"));
  EXPECT_THAT(split({{six}}, 2, {{0, 0}}), Refuses("2 positional entries for 1 arguments"));
  EXPECT_THAT(split({{six}}, 2, {{}, {{"maks", 0}}}), Refuses("\"maks\", which is no argument"));

  const auto merge = [](const std::vector<Arguments>& parts, const ChunkSpec& spec = {}) {
    return [=] { return merge_microbatches(parts, spec); };
  };
  const Arguments one{{six}};
  EXPECT_THAT(merge({}), Refuses("no microbatches"));
  EXPECT_THAT(merge({one, Arguments{}}), Refuses("microbatch 1 has 0 positional"));
  EXPECT_THAT(merge({one, Arguments{{six.t()}}}), Refuses("argument 0 of microbatch 1 has another dtype or shape"));
  EXPECT_THAT(merge({one, Arguments{{six * 2}}}, {{ChunkSpec::kReplicate}}), Refuses("is no copy"));
}

}  // namespace
}  // namespace rankwise
