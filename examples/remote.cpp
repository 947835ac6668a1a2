// A parameter server. Rank 0 owns a weight, and has every worker add to it:
//   rankwise run -n 3 build/examples/remote      or      mpirun -n 3 build/examples/remote
#include <iostream>
#include <mutex>
#include <rankwise/rpc.hpp>

using rankwise::Function;
using rankwise::Remote;

constexpr Function<void(Remote<at::Tensor>, at::Tensor)> kAdd{"add"};
constexpr Function<void(Remote<at::Tensor>, double)> kTrain{"train"};

int main() {
  std::mutex mutex;
  rankwise::Functions functions;
  functions.add(kAdd, [&](const Remote<at::Tensor>& weight, const at::Tensor& update) {
    const std::scoped_lock lock(mutex);
    weight.local().add_(update);
  });
  functions.add(kTrain, [](rankwise::Worker& self, const Remote<at::Tensor>& weight, double step) {
    self.call(weight.owner(), kAdd, weight, at::full({4}, step));
  });

  const rankwise::Group world = rankwise::join();
  const int rank = world->getRank();
  rankwise::Worker worker(world, rank == 0 ? "server" : "trainer" + std::to_string(rank), functions);

  if (rank == 0) {
    const Remote<at::Tensor> weight = worker.keep(at::zeros({4}));
    std::vector<rankwise::Future<void>> steps;
    for (const std::string& name : worker.names()) {
      steps.push_back(worker.call_async(name, kTrain, weight, 0.5));
    }
    for (const rankwise::Future<void>& step : steps) {
      step.get();
    }
    const auto sum = weight.fetch().then([](const at::Tensor& value) { return value.sum().item<double>(); });
    std::cout << "sum " << sum.get() << '\n';
  }
  worker.shutdown();
}
