#include <torch/nn/init.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/normalization.h>
#include <torch/optim/sgd.h>

#include "runtime/trainer/expectations.hpp"

namespace rankwise {
namespace {

namespace nn = torch::nn;
using at::Tensor;

/// The output and all gradients of one pass.
template <typename Call, typename Gradients>
Weights pass(const Call& call, const Gradients& gradients, const Tensor& input) {
  const Tensor x = input.clone().requires_grad_();
  const Tensor output = call(x);
  output.backward(sample(99, output.sizes()));
  Weights results = gradients();
  results.insert({{"output", output.detach()}, {"input", x.grad()}});
  return results;
}

template <typename Module>
Weights parallel_pass(const Parallel<Module>& module, const Mesh& mesh, const Tensor& input) {
  module->zero_grad();
  return pass([&](const Tensor& x) { return gather_sequence(module(split_sequence(x, mesh)), mesh); },
              [&] { return module.gather_gradients(); }, input);
}

template <typename Module>
Weights plain_pass(const std::shared_ptr<Module>& module, const Tensor& input) {
  module->zero_grad();
  return pass([&](const Tensor& x) { return module->forward(x); }, [&] { return gradients_of(*module); }, input);
}

template <typename Module, typename... Arguments>
std::shared_ptr<Module> seeded(int seed, const Arguments&... arguments) {
  at::manual_seed(seed);
  return std::make_shared<Module>(arguments...);
}

RANKWISE_TEST(TensorParallel, ARowwiseLinearOf16By10IsTheOneRankLayerBeforeAndAfterTraining, 4) {
  const Group world = join();
  const Mesh mesh(world, {{"tp", 4}}, {.blocks = 4, .threads = 1});
  const Mesh one = alone(world, mesh.options());
  for (int seed = 0; seed < 100; ++seed) {
    const auto plain = seeded<nn::LinearImpl>(seed, 16, 10);
    // Only the first rank's values count.
    const auto split = parallelize(seeded<nn::LinearImpl>(seed + rank(), 16, 10), mesh, {{"", Style::rowwise()}});
    const auto whole = parallelize(seeded<nn::LinearImpl>(seed, 16, 10), one, {{"", Style::rowwise()}});
    expect_same_bits(split.gather_weights(), weights_of(*plain));
    expect_close(parallel_pass(split, mesh, sample(seed, {8, 16})), plain_pass(plain, sample(seed, {8, 16})), 1e-6);

    torch::optim::SGD of_split(split.parameters(), 0.25);
    torch::optim::SGD of_whole(whole.parameters(), 0.25);
    for (int step = 0; step < 3; ++step) {
      const Tensor input = sample(seed + step, {8, 16});
      expect_same_bits(parallel_pass(split, mesh, input), parallel_pass(whole, one, input));
      of_split.step();
      of_whole.step();
      expect_same_bits(split.gather_weights(), whole.gather_weights());
    }
  }
}

/// Uneven blocks, a fused layer, an activation whose bits depend on the length, and parameters outside the plan.
struct Gated : nn::Module {
  Tensor forward(const Tensor& x) {
    const auto halves = fused(norm(x)).chunk(2, -1);
    return down(at::silu(halves[0]) * halves[1] * gain);
  }

  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({5})));
  nn::Linear fused = register_module("fused", nn::Linear(5, 2 * 37));
  nn::Linear down = register_module("down", nn::Linear(37, 5));
  Tensor gain = register_parameter("gain", at::full({}, 1.5));
};

RANKWISE_TEST(TensorParallel, EveryKindOfWrapperHasTheOneRankBitsAndThePlainValues, 2, 3) {
  const Group world = join();
  const Tensor input = sample(1, {3, 12, 5});
  for (const bool by_sequence : {false, true}) {
    const Mesh mesh(world, {{"tp", -1}}, {.blocks = 6, .sequence_parallel = by_sequence, .threads = 1});
    const Mesh one = alone(world, {.blocks = 6});
    const auto check = [&](const auto& make, const auto& wrap) {
      const Weights actual = parallel_pass(wrap(make(), mesh), mesh, input);
      expect_same_bits(actual, parallel_pass(wrap(make(), one), one, input));
      expect_close(actual, plain_pass(make(), input), 1e-5);
    };
    const auto by = [](const Plan& plan) {
      return [=](const auto& module, const Mesh& where) { return parallelize(module, where, plan); };
    };
    check([] { return seeded<Gated>(0); }, by({{"fused", Style::columnwise(2)}, {"down", Style::rowwise()}}));
    check([] { return seeded<nn::LinearImpl>(0, 5, 10); }, by({{"", Style::columnwise()}}));
    check([] { return seeded<Gated>(0); },
          [](const auto& module, const Mesh& where) { return sequence_parallel(module, where); });
  }
}

RANKWISE_TEST(TensorParallel, DropoutDiffersByBlockAndByCallAndNotByLayout, 2) {
  const Group world = join();
  const Mesh mesh(world, {{"tp", 2}}, {.blocks = 4, .sequence_parallel = true});
  const Mesh one = alone(world, {.blocks = 4});
  const auto split = sequence_parallel(nn::Dropout(0.5), mesh);
  const Tensor ones = at::ones({1, 4, 2000});
  const Tensor first = gather_sequence(split(split_sequence(ones, mesh)), mesh);
  EXPECT_TRUE(same_bits(first, sequence_parallel(nn::Dropout(0.5), one)(ones)));
  EXPECT_FALSE(at::equal(first, gather_sequence(split(split_sequence(ones, mesh)), mesh)));
  EXPECT_EQ(std::get<0>(at::unique_dim(first[0], 0)).size(0), 4);
  EXPECT_NEAR(first.mean().item<double>(), 1, 0.05);
  EXPECT_THAT([&] { return split(at::ones({1, 3, 2})); }, Refuses("6 tokens, which is no multiple of blocks"));
  EXPECT_THAT([&] { return split(at::ones({4, 2})); }, Refuses("rows that were flattened"));
}

RANKWISE_TEST(VocabularyParallel, TheEmbeddingAndTheLossArePyTorchs, 1, 2) {
  const Mesh mesh(join(), {{"tp", -1}}, {.blocks = 4, .sequence_parallel = true});
  const auto options = nn::EmbeddingOptions(11, 6).padding_idx(3);
  const auto plain_table = seeded<nn::EmbeddingImpl>(0, options);
  const auto plain_head = seeded<nn::LinearImpl>(1, 6, 11);
  const auto table = vocabulary_parallel(nn::Embedding(seeded<nn::EmbeddingImpl>(0, options)), mesh);
  const auto head = parallelize(seeded<nn::LinearImpl>(1, 6, 11), mesh, {{"", Style::columnwise()}});
  const Tensor tokens = at::tensor({0L, 10L, 3L, 5L, 5L, 2L, 9L, 5L}).view({2, 4});
  const Tensor targets = at::tensor({1L, -100L, 10L, 0L, 7L, 7L, -100L, 3L}).view({2, 4});

  // Logits of this size overflow an exponential that is not shifted.
  const Tensor loss = cross_entropy(head, table(tokens) * 100, targets) + cross_entropy(table, table(tokens), targets);
  const Tensor hidden = plain_table->forward(tokens).flatten(0, 1);
  const Tensor reference = at::cross_entropy_loss(plain_head->forward(hidden * 100), targets.flatten()) +
                           at::cross_entropy_loss(at::linear(hidden, plain_table->weight), targets.flatten());
  loss.backward();
  reference.backward();
  expect_close({{"loss", loss}, {"logits", logits(head, table(tokens)).flatten(0, 1)}},
               {{"loss", reference}, {"logits", plain_head->forward(hidden)}}, 1e-6);
  expect_close(table.gather_gradients(), gradients_of(*plain_table), 1e-4);
  expect_close(head.gather_gradients(), gradients_of(*plain_head), 1e-4);

  EXPECT_THAT([&] { return cross_entropy(head, table(tokens).flatten(0, 1), targets); }, Refuses("were flattened"));
  EXPECT_THAT([&] { return table(tokens + 1); }, Refuses("token 11 is outside the vocabulary of 11"));
  EXPECT_THAT([&] { return cross_entropy(head, table(tokens), targets + 1); }, Refuses("token -99 is outside"));
  EXPECT_THAT([&] { return cross_entropy(head, table(tokens), targets[0]); }, Refuses("expected 8 targets"));
}

/// Attention in which each feature is a head.
struct Attending : nn::Module {
  Tensor forward(const Tensor& x, const Tensor& memory) { return out(query(x) * key(memory).mean(-2, true)); }

  nn::Linear query = register_module("query", nn::Linear(5, 6));
  nn::Linear key = register_module("key", nn::Linear(5, 6));
  nn::Linear out = register_module("out", nn::Linear(6, 5));
};

RANKWISE_TEST(TensorParallel, AnInputMayBeGivenTwiceAndTheResultChangedInPlace, 2) {
  const Mesh mesh(join(), {{"tp", 2}}, {.blocks = 6, .sequence_parallel = true});
  const auto plain = seeded<Attending>(0);
  const auto split =
      parallelize(seeded<Attending>(0), mesh,
                  {{"query", Style::columnwise()}, {"key", Style::columnwise()}, {"out", Style::rowwise()}});
  const auto residual = [&](const Tensor& whole) {
    const Tensor x = split_sequence(whole, mesh);
    return gather_sequence(split(x, x).add_(x), mesh);
  };
  // A frozen layer gets no gradient, also when it is frozen only now.
  split->query->weight.requires_grad_(false);
  plain->query->weight.requires_grad_(false);
  const Tensor input = sample(0, {1, 6, 5});
  expect_close(
      pass(
          residual, [&] { return split.gather_gradients(); }, input),
      pass([&](const Tensor& x) { return plain->forward(x, x) + x; }, [&] { return gradients_of(*plain); }, input),
      1e-5);
  EXPECT_THAT([&] { return split(input, input + 1); }, Refuses("only one activation"));
  nn::init::zeros_(split->key->weight);
  EXPECT_THAT([&] { return split(input, input); }, Refuses("changed after it was cut"));
}

struct Pair : nn::Module {
  using Step = std::function<Tensor(const Tensor&)>;
  explicit Pair(Step middle = at::relu, Step last = at::alias) : between(std::move(middle)), after(std::move(last)) {}

  Tensor forward(const Tensor& x) { return after(down(between(up(x)))); }

  Step between;
  Step after;
  nn::Linear up = register_module("up", nn::Linear(8, 16));
  nn::Linear down = register_module("down", nn::Linear(16, 8));
};

TEST(TensorParallel, AModuleThatCannotBeCutAsPlannedIsRefused) {
  const Mesh mesh(join(), {}, {.blocks = 2});
  const Plan usual{{"up", Style::columnwise()}, {"down", Style::rowwise()}};
  const auto calling = [&](const std::shared_ptr<Pair>& pair, const Plan& plan) {
    return [=] { return parallelize(pair, mesh, plan)(at::zeros({2, 4, 8})); };
  };
  const auto softmax = [](const Tensor& x) { return x.softmax(-1); };
  const auto four_heads = [](const Tensor& x) { return x.unflatten(-1, {4, -1}).softmax(-1).flatten(-2); };
  const auto heads_of_four = [](const Tensor& x) { return x.unflatten(-1, {-1, 4}).softmax(-1).flatten(-2); };
  EXPECT_NO_THROW(calling(std::make_shared<Pair>(heads_of_four), usual)());
  EXPECT_THAT(calling(std::make_shared<Pair>(four_heads), usual), Refuses("something else block by block"));
  EXPECT_THAT(calling(std::make_shared<Pair>(softmax), usual), Refuses("something else block by block"));
  EXPECT_THAT(calling(std::make_shared<Pair>(at::relu, at::tanh), usual), Refuses("something else block by block"));
  const auto dropping = std::make_shared<Pair>();
  dropping->after = [pair = dropping.get()](const Tensor& x) { return at::dropout(x, 0.1, pair->is_training()); };
  EXPECT_THAT(calling(dropping, usual), Refuses("changes the result of its row-wise layer"));

  const auto shifted = std::make_shared<Pair>();
  shifted->after = [shift = shifted->register_parameter("shift", at::zeros({8}))](const Tensor& x) {
    return x + shift;
  };
  EXPECT_THAT(calling(shifted, usual), Refuses("something else block by block"));

  EXPECT_THAT(calling(std::make_shared<Pair>(), {{"fc", Style::rowwise()}}), Refuses("which has \"up\" \"down\""));
  EXPECT_THAT(calling(std::make_shared<Pair>(), {{"up", Style::by_heads(1)}}), Refuses("1 heads.*blocks=2"));
  EXPECT_THAT(calling(std::make_shared<Pair>(), {{"up", Style::columnwise(3)}}), Refuses("not 3 equal parts"));
  EXPECT_THAT(calling(std::make_shared<Pair>(), {}), Refuses("a plan needs a layer"));
  EXPECT_THAT([&] { return parallelize(fully_shard(std::make_shared<Pair>(), mesh), mesh, usual); },
              Refuses("split it before you shard it"));

  const auto over_tokens = std::make_shared<Pair>([](const Tensor& x) { return x.cumsum(-2); });
  EXPECT_THAT([&] { return sequence_parallel(over_tokens, mesh)(sample(0, {4, 8})); }, Refuses("each token alone"));
}

}  // namespace
}  // namespace rankwise
