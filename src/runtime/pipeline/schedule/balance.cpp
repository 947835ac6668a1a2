#include "runtime/pipeline/schedule/balance.hpp"

#include <algorithm>
#include <limits>

namespace rankwise::runtime {

std::vector<int> balanced_stages(const std::vector<double>& costs, int stages) {
  const int layers = static_cast<int>(costs.size());
  std::vector<int> stage_of(layers, stages - 1);
  if (layers <= stages) {
    for (int layer = 0; layer + 1 < layers; ++layer) {
      stage_of[layer] = layer;
    }
    return stage_of;
  }
  // For the first `end` layers on the stages so far: the least sum of the stages' squared costs, and where the last
  // of those stages begins.
  std::vector<double> best(layers + 1, std::numeric_limits<double>::infinity());
  std::vector<std::vector<int>> begins(stages, std::vector<int>(layers + 1));
  best[0] = 0;
  const double unit = std::max(*std::ranges::max_element(costs), std::numeric_limits<double>::min());
  for (int stage = 0; stage < stages; ++stage) {
    for (int end = layers; end >= 0; --end) {
      best[end] = std::numeric_limits<double>::infinity();
      double cost = 0;
      for (int begin = end - 1; begin >= stage; --begin) {
        cost += costs[begin] / unit;
        if (const double total = best[begin] + (cost * cost); total < best[end]) {
          best[end] = total;
          begins[stage][end] = begin;
        }
      }
    }
  }
  for (int stage = stages - 1, end = layers; stage >= 0; end = begins[stage--][end]) {
    std::fill(stage_of.begin() + begins[stage][end], stage_of.begin() + end, stage);
  }
  return stage_of;
}

}  // namespace rankwise::runtime
