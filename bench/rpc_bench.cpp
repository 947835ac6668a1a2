// The C++ half of rpc.py, for two ranks: rpc_bench FUNCTION ELEMENTS CALLS
// FUNCTION is echo or first. Prints the median seconds of a call from rank 0 to rank 1.
#include <ATen/Parallel.h>

#include <algorithm>
#include <iostream>

#include "rankwise/rpc.hpp"

int main(int /*count*/, char** arguments) {
  using Function = rankwise::Function<at::Tensor(at::Tensor)>;
  at::set_num_threads(1);
  rankwise::Functions functions;
  functions.add(Function{"echo"}, [](at::Tensor tensor) { return tensor; });
  functions.add(Function{"first"}, [](const at::Tensor& tensor) { return tensor.slice(0, 0, 1).clone(); });
  const rankwise::Group world = rankwise::join();
  rankwise::Worker worker(world, world->getRank() == 0 ? "caller" : "callee", functions);

  if (world->getRank() == 0) {
    const at::Tensor tensor = at::rand({std::stol(arguments[2])});
    std::vector<double> seconds(std::stoul(arguments[3]));
    // The first pass warms up.
    for (int pass = 0; pass < 2; ++pass) {
      for (double& each : seconds) {
        const auto start = std::chrono::steady_clock::now();
        const at::Tensor result = worker.call("callee", Function{arguments[1]}, tensor);
        each = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
        TORCH_CHECK(result.equal(tensor.slice(0, 0, result.numel())), "the result is wrong");
      }
    }
    std::ranges::sort(seconds);
    std::cout << "figure " << seconds[seconds.size() / 2] << '\n';
  }
  worker.shutdown();
}
