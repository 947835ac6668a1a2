#pragma once

#include "runtime/backend/shm/reduce.hpp"

namespace rankwise::shm {

/// The common case of `reduce` in a single pass, with the whole tree in registers: SUM and AVG of 2 to 8 inputs in
/// float32, bfloat16 or float16. Returns how many leading bytes it has done, which is none in any other case.
size_t sum_whole_vectors(const Operands& operands, size_t bytes, std::byte* output, std::byte* copy);

}  // namespace rankwise::shm
