#pragma once

#include <cstdint>
#include <vector>

#include "tensor/compare/closeness.hpp"

namespace rankwise::tensor {

/// One Spread for each dimension, with no position marked.
std::vector<Spread> empty_spread(const Shape& shape);

/// Marks where the wrong elements of a box lie. `wrong` has a 1 or a 0 for each element, row-major, at least one of
/// them 1. It is overwritten.
void mark_wrong(const Box& box, std::uint8_t* wrong, std::vector<Spread>& spread);

void merge_spread(const std::vector<Spread>& part, std::vector<Spread>& whole);

}  // namespace rankwise::tensor
