#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tensor/diagnose/evidence.hpp"

namespace rankwise::tensor {

/// Positions `begin` to `end` of one dimension, without `end`.
struct Interval {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

/// Where a dimension holds wrong elements. All borders but the outer two are good only to the spread's grain.
std::vector<Interval> runs_of(const Spread& spread);

/// "rows", "column", "elements" or "dimension 2, positions", to be followed by numbers.
std::string name_positions(size_t dim, size_t dims, bool plural);

/// Where the wrong elements lie.
struct Region {
  std::string text;
  std::string shards;  ///< "shard 1 of 4 along dimension 0", if they fill most of some shards and lie in no other.
  bool solid = false;  ///< They fill most of a part of the tensor that has a simple description.
  bool block = false;  ///< They fill one box, which may be the whole tensor.
};

Region locate(const Evidence& evidence);

}  // namespace rankwise::tensor
