#include <torch/nn/init.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/dropout.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "runtime/trainer/expectations.hpp"

namespace rankwise {
namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;
using at::Tensor;

/// A user's own model, which knows nothing of ranks.
struct Net : nn::Module {
  explicit Net(double dropout) : drop(register_module("drop", nn::Dropout(dropout))) {
    frozen->weight.requires_grad_(false);
  }

  Tensor forward(const Tensor& x, bool detour) {
    const Tensor hidden = drop(at::silu(norm(first(x))));
    return last(frozen(detour ? rare(hidden) : hidden));
  }

  nn::Dropout drop;
  nn::Linear first = register_module("first", nn::Linear(nn::LinearOptions(7, 33).bias(false)));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(33));
  nn::Linear rare = register_module("rare", nn::Linear(33, 33));
  nn::Linear never = register_module("never", nn::Linear(2, 2));
  nn::Linear frozen = register_module("frozen", nn::Linear(33, 33));
  nn::Linear last = register_module("last", nn::Linear(33, 3));
};

std::shared_ptr<Net> make_net(double dropout = 0.2, at::ScalarType dtype = at::kFloat) {
  at::manual_seed(0);
  auto net = std::make_shared<Net>(dropout);
  for (const Tensor& tensor : net->parameters()) {
    tensor.set_data(tensor.to(dtype));
  }
  return net;
}

template <typename Model>
Tensor loss_of(Model&& model, std::int64_t step, std::int64_t microbatch, at::ScalarType dtype = at::kFloat) {
  return model(sample((100 * step) + microbatch, {5, 7}).to(dtype), microbatch == 1).square().mean();
}

/// Returns the weights and buffers, and the last step's loss, norm and loss scale.
Weights train(const Parallel<Net>& model, Trainer& trainer, optim::Optimizer& optimizer, std::int64_t until,
              at::ScalarType dtype = at::kFloat) {
  std::vector<double> figures;
  while (trainer.steps() < until) {
    figures = {trainer.accumulate([&](auto microbatch) { return loss_of(model, trainer.steps(), microbatch, dtype); }),
               trainer.clip_grad_norm(0.05), trainer.loss_scale()};
    trainer.step(optimizer);
  }
  Weights results = model.gather_weights();
  results["figures"] = at::tensor(figures, at::kDouble);
  return results;
}

Weights trained_on(const Mesh& mesh, const ShardOptions& options, at::ScalarType dtype = at::kFloat) {
  const auto model = fully_shard(make_net(0.2, dtype), mesh, options);
  optim::AdamW optimizer(model.parameters(), 1e-2);
  const bool scales = options.precision.parameters == at::kHalf;
  Trainer trainer(model, scales ? std::optional(LossScaling{.initial = 0x1p21, .growth_interval = 2}) : std::nullopt);
  return train(model, trainer, optimizer, scales ? 8 : 3, dtype);
}

RANKWISE_TEST(Trainer, TwelveMicrobatchesGiveTheSameBitsOnAnyRanksAndInAnyPrecision, 2, 3, 4, 6) {
  const Group world = join();
  const MeshOptions options{.microbatches = 12, .threads = 1};
  const Mesh one = alone(world, options);
  std::vector<Mesh> meshes;
  for (int fsdp = 1; fsdp <= world_size(); ++fsdp) {
    if (world_size() % fsdp == 0) {
      meshes.push_back(Mesh(world, {{"dp", -1}, {"fsdp", fsdp}}, options));
    }
  }
  for (const auto& [precision, dtype] : std::vector<std::pair<Precision, at::ScalarType>>{
           {{}, at::kFloat},
           {{}, at::kBFloat16},
           {{.reduction = at::kBFloat16}, at::kFloat},
           {{.parameters = at::kBFloat16, .reduction = at::kFloat, .buffers = at::kBFloat16}, at::kFloat},
           {{.parameters = at::kHalf, .buffers = at::kHalf}, at::kFloat}}) {
    Precision whole = precision;
    whole.buffers = dtype == at::kFloat ? precision.buffers : dtype;
    const Weights reference = trained_on(one, {.precision = whole}, dtype);
    EXPECT_FALSE(at::allclose(reference.at("last.bias").to(at::kFloat), make_net()->last->bias, 0, 5e-3));
    for (const Mesh& mesh : meshes) {
      SCOPED_TRACE(testing::Message() << "fsdp=" << mesh.size("fsdp") << ", " << whole.parameters.value_or(dtype));
      expect_same_bits(trained_on(mesh, {.precision = whole, .bucket_bytes = 2048}, dtype), reference);
    }
  }
}

RANKWISE_TEST(Trainer, GradientsNormAndBuffersAreThoseOfAPlainLoop, 2) {
  const Group world = join();
  const auto plain = make_net(0);
  double mean = 0;
  Tensor statistics = at::zeros({33});
  for (int microbatch = 0; microbatch < 4; ++microbatch) {
    plain->norm->reset_running_stats();
    const Tensor loss = loss_of([&](const Tensor& x, bool detour) { return plain->forward(x, detour); }, 0, microbatch);
    (loss / 4).backward();
    mean += loss.item<double>() / 4;
    statistics += plain->norm->running_mean / 4;
  }
  Weights reference = gradients_of(*plain);
  Tensor squares = at::zeros({});
  std::ranges::for_each(reference, [&](const auto& each) { squares += each.second.square().sum(); });

  const Mesh replicas(world, {{"dp", 2}}, {.microbatches = 4});
  const Mesh shards(world, {{"fsdp", 2}}, {.microbatches = 4});
  const auto unlike = make_net(0);
  unlike->last->bias.variable_data().add_(rank());
  for (const auto& model : {replicate(unlike, replicas, {.bucket_bytes = 512}), fully_shard(make_net(0), shards)}) {
    Trainer trainer(model, LossScaling{});
    EXPECT_NEAR(trainer.accumulate([&](auto microbatch) { return loss_of(model, 0, microbatch); }), mean, 1e-6);
    expect_close(model.gather_gradients(), reference, 1e-5);
    EXPECT_FALSE(model->never->weight.grad().defined() || model->frozen->weight.grad().defined());
    EXPECT_TRUE(at::allclose(model->norm->running_mean, statistics, 1e-5, 1e-7));
    EXPECT_EQ(model->norm->num_batches_tracked.item<int>(), 1);
    EXPECT_NEAR(trainer.clip_grad_norm(0.01), squares.sqrt().item<double>(), 1e-6);
    EXPECT_NEAR(trainer.clip_grad_norm(5), 0.01, 1e-6);
  }
}

RANKWISE_TEST(Trainer, AnOverflowOnOneRankSkipsTheStepOnAll, 2) {
  const auto model = fully_shard(make_net(), Mesh(join(), {{"fsdp", 2}}));
  optim::SGD optimizer(model.parameters(), 0.1);
  Trainer trainer(model, LossScaling{.initial = 8, .growth_interval = 2});
  const auto step = [&](double factor) {
    trainer.accumulate([&](auto microbatch) { return loss_of(model, 0, microbatch) * (microbatch == 1 ? factor : 1); });
    return trainer.step(optimizer);
  };
  const Tensor before = model.gather_weights().at("last.weight");
  EXPECT_FALSE(step(INFINITY));
  EXPECT_TRUE(same_bits(model.gather_weights().at("last.weight"), before));
  EXPECT_EQ(trainer.loss_scale(), 4);
  EXPECT_TRUE(step(1) && step(1));
  EXPECT_EQ(trainer.loss_scale(), 8);
}

RANKWISE_TEST(Trainer, MisuseIsRefusedAndLeavesTheModelUsable, 2) {
  const Group world = join();
  const Mesh mesh(world, {{"fsdp", 2}}, {.microbatches = 2, .threads = 1});
  const auto model = fully_shard(make_net(), mesh);
  optim::AdamW optimizer(model.parameters(), 1e-2);
  Trainer trainer(model);
  EXPECT_THAT([&] { return replicate(make_net(), mesh); }, Refuses("use fully_shard"));
  EXPECT_THAT([&] { return fully_shard(model, mesh); }, Refuses("already"));
  EXPECT_THAT([&] { return trainer.step(optimizer); }, Refuses("needs a call of accumulate"));
  EXPECT_THAT([&] { trainer.accumulate([&](auto) { return model(sample(0, {5, 7}), false); }); },
              Refuses("one floating-point number"));
  EXPECT_THAT([&] { trainer.accumulate([&](auto) { return model(sample(0, {5, 8}), false); }); }, Refuses("shapes"));
  model->eval();
  EXPECT_THAT([&] { loss_of(model, 0, 0).backward(); }, Refuses("must be Trainer::accumulate's"));
  model->train();
  model->norm->reset_running_stats();
  expect_same_bits(train(model, trainer, optimizer, 3), trained_on(alone(world, mesh.options()), {}));

  const Mesh split(world, {{"tp", 2}}, {.sequence_parallel = true});
  const auto unwrapped = replicate(nn::Linear(3, 3), split);
  const auto on_a_part = [&](auto) { return unwrapped(split_sequence(sample(0, {4, 3}), split)).sum(); };
  EXPECT_THAT([&] { Trainer(unwrapped).accumulate(on_a_part); }, Refuses("weight differs.*sequence_parallel"));
  EXPECT_THAT([&] { Trainer(sequence_parallel(nn::Linear(3, 3), split)); }, Refuses("weight is not reduced"));
}

std::filesystem::path shared_file(const Mesh& mesh) {
  const Tensor number = at::full({1}, ::getpid(), at::kLong);
  std::vector numbers{number};
  mesh.group("fsdp")->broadcast(numbers)->wait();
  return std::filesystem::temp_directory_path() / ("rankwise-checkpoint-" + std::to_string(number.item<int>()));
}

RANKWISE_TEST(Checkpoint, EveryOptimizerResumesAtAnotherLayoutWithTheSameBits, 3) {
  const Group world = join();
  const Mesh shards(world, {{"fsdp", 3}}, {.microbatches = 3, .threads = 1});
  const Mesh replicas(world, {{"dp", 3}}, shards.options());
  const std::filesystem::path file = shared_file(shards);
  const auto check = [&]<typename Optimizer>(std::type_identity<Optimizer>, const auto& options) {
    const auto first = fully_shard(make_net(), shards);
    const auto second = replicate(make_net(), replicas);
    Optimizer of_first(first.parameters(), options);
    Optimizer of_second(second.parameters(), options);
    Trainer running(first, LossScaling{.growth_interval = 3});
    Trainer resumed(second, LossScaling{.growth_interval = 3});
    of_first.param_groups().front().options().set_lr(0.02);
    train(first, running, of_first, 2);
    running.save(file, of_first);
    resumed.load(file, of_second);
    expect_same_bits(train(second, resumed, of_second, 4), train(first, running, of_first, 4));
  };
  check(std::type_identity<optim::AdamW>(), optim::AdamWOptions().amsgrad(true));
  check(std::type_identity<optim::SGD>(), optim::SGDOptions(0.1).momentum(0.9));
  check(std::type_identity<optim::RMSprop>(), optim::RMSpropOptions().centered(true).momentum(0.5));
  check(std::type_identity<optim::Adagrad>(), optim::AdagradOptions());
  std::filesystem::remove(file);
}

// The file holds the first two steps of `running`.
RANKWISE_TEST(Checkpoint, OneOfFormatVersionOneStillResumes, 2) {
  const Mesh mesh(join(), {{"fsdp", 2}}, {.microbatches = 2, .threads = 1});
  const auto three_steps = [&](double first_value, double rate, const char* file) {
    nn::Linear linear(2, 2);
    nn::init::constant_(linear->weight, first_value);
    nn::init::constant_(linear->bias, first_value);
    const auto model = fully_shard(linear, mesh);
    optim::AdamW optimizer(model.parameters(), rate);
    Trainer trainer(model);
    if (file != nullptr) {
      trainer.load(file, optimizer);
      EXPECT_EQ(trainer.steps(), 2);
    }
    while (trainer.steps() < 3) {
      trainer.accumulate([&](auto microbatch) { return model(at::arange(2.0) + microbatch).square().sum(); });
      trainer.step(optimizer);
    }
    return model.gather_weights();
  };
  const Weights running = three_steps(0.5, 0.2, nullptr);
  expect_close(three_steps(9, 1e-3, RANKWISE_VERSION_ONE "/checkpoint.safetensors"), running, 1e-4);
}

RANKWISE_TEST(Checkpoint, AFileThatDoesNotFitIsRefusedOnEveryRankAndChangesNothing, 2) {
  const Mesh mesh(join(), {{"fsdp", 2}});
  const std::filesystem::path file = shared_file(mesh);
  const auto model = fully_shard(make_net(), mesh);
  optim::AdamW optimizer(model.parameters());
  optim::SGD other(model.parameters(), 0.1);
  Trainer trainer(model);
  EXPECT_THAT([&] { trainer.save(file / "absent", optimizer); }, Refuses("cannot write .*absent"));
  trainer.save(file, other);
  Weights before = train(model, trainer, optimizer, 1);
  before.erase("figures");

  EXPECT_THAT([&] { trainer.load(file, optimizer); }, Refuses("another optimizer than AdamW"));
  EXPECT_THAT([&] { trainer.load(rank() == 1 ? file / "absent" : file, other); }, Refuses("cannot load .*absent"));
  const auto lone = replicate(make_net(), alone(mesh.group("fsdp"), {}));
  optim::SGD of_lone(lone.parameters(), 0.1);
  EXPECT_THAT([&] { Trainer(lone).load(file, of_lone); }, Refuses("had 2 microbatches, and this layout gives them 1"));
  Weights wrong = read_safetensors(file);
  wrong["last.bias"] = at::zeros({4});
  EXPECT_THAT([&] { model.load_weights(wrong); }, Refuses("last.bias has shape .4., expected .3."));
  model.save_weights(file);
  EXPECT_THAT([&] { trainer.load(file, optimizer); }, Refuses("no Trainer's checkpoint"));
  expect_same_bits(model.gather_weights(), before);
  expect_same_bits(read_safetensors(file), before);
  EXPECT_EQ(trainer.steps(), 1);
  mesh.group("fsdp")->barrier()->wait();

  nn::Linear later(1, 1);
  later->register_buffer("trainer/version", at::full({}, 2, at::kLong));
  fully_shard(later, mesh).save_weights(file);
  EXPECT_THAT([&] { trainer.load(file, optimizer); }, Refuses("has version 2, and this release reads version 1"));
  mesh.group("fsdp")->barrier()->wait();
  std::filesystem::remove(file);
}

}  // namespace
}  // namespace rankwise
