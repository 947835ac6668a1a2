#pragma once

#include <vector>

namespace rankwise::runtime {

/// The stage of each layer: runs of layers whose costs are as even as can be. The last stage always has the last
/// layer. Other stages are empty only if there are too few layers.
std::vector<int> balanced_stages(const std::vector<double>& costs, int stages);

}  // namespace rankwise::runtime
