// planted_trainer FAULT [pipeline]: a small parallel program for `rankwise check` to judge.
#include <torch/optim/sgd.h>

#include "rankwise/trainer.hpp"

namespace {

struct Net : torch::nn::Module {
  Net(const rankwise::Mesh& mesh, double given_slope)
      : slope(given_slope),
        first(fully_shard(register_module("first", torch::nn::Linear(8, 64)), mesh)),
        last(fully_shard(register_module("last", torch::nn::Linear(64, 4)), mesh)) {}

  at::Tensor forward(const at::Tensor& x) {
    const at::Tensor hidden = at::tanh(first(x) * slope);
    rankwise::mark("hidden", hidden);
    return last(hidden);
  }

  double slope;
  rankwise::Parallel<torch::nn::LinearImpl> first;
  rankwise::Parallel<torch::nn::LinearImpl> last;
};

void train_pipeline(const rankwise::Group& world, const std::string& fault) {
  const rankwise::Mesh mesh(world, {{"pp", -1}}, {.microbatches = 4, .threads = 1});
  const int ranks = world->getSize();
  at::manual_seed(0);
  const auto net = std::make_shared<Net>(mesh, fault == "slope" && world->getRank() == 1 ? 1.5 : 1);
  rankwise::Pipeline model(net, mesh, 2, {.schedule = rankwise::Schedule::zero_bubble});
  model.add(net->first);
  model.add({net->last.ptr()}, [&](const at::Tensor& x) {
    TORCH_CHECK(fault != "throws" || ranks == 1, "a planted failure");
    return net->last(at::tanh(x * net->slope));
  });
  torch::optim::SGD optimizer(model.parameters(), 0.1);
  rankwise::Trainer trainer(model);
  while (trainer.steps() < 1'000'000) {
    const std::vector<at::Tensor> batches = at::randn({32, 8}).chunk(4);
    trainer.accumulate([&](std::int64_t microbatch) { return rankwise::Arguments{{batches[microbatch]}}; },
                       [&](const std::vector<at::Tensor>& results, const rankwise::Arguments& /*given*/) {
                         return results[0].square().mean() / (fault == "scale" ? ranks : 1);
                       });
    trainer.step(optimizer);
  }
}

}  // namespace

int main(int count, char** arguments) {
  const std::string fault = arguments[1];
  const rankwise::Group world = rankwise::join();
  if (count > 2) {
    train_pipeline(world, fault);
    return 0;
  }
  const int rank = world->getRank();
  const int ranks = world->getSize();
  // With no fixed number of microbatches, the sums are right but in another order.
  const rankwise::Mesh mesh(world, {{"fsdp", -1}}, {.microbatches = fault == "rounding" ? 0 : 4, .threads = 1});
  at::manual_seed(0);
  const auto model = fully_shard(std::make_shared<Net>(mesh, fault == "slope" && rank == 1 ? 1.5 : 1), mesh);
  torch::optim::SGD optimizer(model.parameters(), 0.1);
  rankwise::Trainer trainer(model);
  while (trainer.steps() < 1'000'000) {
    const std::vector<at::Tensor> batches = at::randn({32, 8}).chunk(mesh.options().microbatches);
    trainer.accumulate([&](std::int64_t microbatch) {
      TORCH_CHECK(fault != "throws" || rank != 1, "a planted failure");
      const at::Tensor loss = model(batches[fault == "same_data" ? microbatch / ranks : microbatch]).square().mean();
      return fault.ends_with("scale") || (fault == "one_loss" && rank == 1) ? loss / ranks : loss;
    });
    if (fault.starts_with("clipped")) {
      trainer.clip_grad_norm(1e-3);
    }
    trainer.step(optimizer);
  }
}
