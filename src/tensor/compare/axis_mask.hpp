#pragma once

#include <cstdint>
#include <vector>

#include "tensor/compare/closeness.hpp"

// Builds the projection of the wrong elements onto each dimension.
namespace rankwise::tensor {

/// One mask for each dimension, with no position marked.
std::vector<AxisMask> empty_masks(const Shape& shape);

/// Marks the positions of a box's wrong elements. `wrong` has a 1 or a 0 for each element, row-major, with at least one
/// 1, and is overwritten.
void mark_wrong(const Box& box, std::uint8_t* wrong, std::vector<AxisMask>& masks);

void merge_masks(const std::vector<AxisMask>& part, std::vector<AxisMask>& whole);

}  // namespace rankwise::tensor
