// The C++ half of training.py and pipeline.py:
//   training_bench KIND VOCABULARY WIDTH HEADS LAYERS MICROBATCHES ROWS CONTEXT STEPS
// KIND is plain, dp, fsdp, tp or a pipeline's schedule. Prints the median seconds of a step, or with no STEPS the peak
// bytes of all tensors.
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

#include <iostream>

#include "rankwise/trainer.hpp"
#include "runtime/trainer/peak_memory.hpp"
#include "runtime/trainer/plain_gpt2.hpp"

namespace {

using Step = std::function<void()>;

Step plain_step(const gpt2::Config& config, const at::Tensor& tokens) {
  const auto model = std::make_shared<gpt2::PlainGpt2>(config);
  const auto optimizer = std::make_shared<torch::optim::AdamW>(model->parameters());
  return [=] {
    optimizer->zero_grad();
    for (const at::Tensor& rows : tokens.unbind()) {
      (model->forward(rows, rows) / tokens.size(0)).backward();
    }
    torch::nn::utils::clip_grad_norm_(model->parameters(), 1.0);
    optimizer->step();
  };
}

template <typename Microbatch>
Step trainer_step(const rankwise::AnyParallel& model, const Microbatch& microbatch) {
  const auto optimizer = std::make_shared<torch::optim::AdamW>(model.parameters());
  const auto trainer = std::make_shared<rankwise::Trainer>(model);
  return [=] {
    trainer->accumulate(microbatch);
    trainer->clip_grad_norm(1.0);
    trainer->step(*optimizer);
  };
}

Step parallel_step(const gpt2::Config& config, const at::Tensor& tokens, const rankwise::Mesh& mesh) {
  const auto model = fully_shard(std::make_shared<gpt2::Gpt2>(config, mesh, rankwise::ShardOptions{}), mesh);
  return trainer_step(model, [=](std::int64_t microbatch) { return model(tokens[microbatch], tokens[microbatch]); });
}

Step pipeline_step(const gpt2::Config& config, const at::Tensor& tokens, const rankwise::Mesh& mesh,
                   const std::string& schedule) {
  const rankwise::Pipeline model = make_pipeline(config, mesh, {.schedule = gpt2::kSchedules.at(schedule)});
  std::cout << "idle " << model.schedule().idle_share() << " stages";
  for (int layer = 0; layer < config.layers + 2; ++layer) {
    std::cout << ' ' << model.stage_of(layer);
  }
  std::cout << '\n';
  return trainer_step(model, [=](std::int64_t microbatch) {
    return rankwise::Arguments{{tokens[microbatch]}, {{"targets", tokens[microbatch]}}};
  });
}

double median_seconds(const Step& step, std::int64_t steps) {
  step();
  std::vector<double> seconds(steps);
  for (double& each : seconds) {
    const auto start = std::chrono::steady_clock::now();
    step();
    each = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(seconds);
  return seconds[steps / 2];
}

}  // namespace

int main(int count, char** arguments) {
  const std::string kind = arguments[1];
  const auto number = [&](int index) { return std::stol(arguments[index]); };
  const gpt2::Config config{.vocabulary = number(2), .width = number(3), .heads = number(4), .layers = number(5)};
  const rankwise::Group world = rankwise::join();
  const bool is_pipeline = gpt2::kSchedules.contains(kind);
  const rankwise::Mesh mesh(world, {{is_pipeline ? "pp" : kind, -1}},
                            {.microbatches = number(6), .blocks = 4, .threads = 1});
  at::manual_seed(0);
  const at::Tensor tokens = at::randint(config.vocabulary, {number(6), number(7), number(8)}, at::kLong);
  const auto make = [&] {
    if (is_pipeline) {
      return pipeline_step(config, tokens, mesh, kind);
    }
    return kind == "plain" ? plain_step(config, tokens) : parallel_step(config, tokens, mesh);
  };
  const double figure =
      count > 9 ? median_seconds(make(), number(9))
                : static_cast<double>(rankwise::PeakMemory::installed().during([&] { median_seconds(make(), 1); }));
  if (world->getRank() == 0) {
    std::cout << "figure " << figure << '\n';
  }
}
