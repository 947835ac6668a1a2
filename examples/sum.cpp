// Sums twelve tensors, with the same bits on 1, 2, 3, 4, 6 or 12 ranks:
//   rankwise run -n 3 build/examples/sum      or      mpirun -n 3 build/examples/sum
#include <iostream>
#include <rankwise/comm.hpp>

int main() {
  const rankwise::Group world = rankwise::join();
  const int share = 12 / world->getSize();

  rankwise::TreeSum sum(world, 12);
  for (int leaf = world->getRank() * share; leaf < (world->getRank() + 1) * share; ++leaf) {
    at::manual_seed(leaf);
    sum.add(at::randn({4}));
  }
  const at::Tensor total = sum.all_reduce();

  if (world->getRank() == 0) {
    for (const at::Tensor& value : total.unbind()) {
      std::cout << std::hexfloat << value.item<float>() << '\n';
    }
  }
}
