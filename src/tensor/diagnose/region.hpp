#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "tensor/diagnose/evidence.hpp"

// Describes where the wrong elements of a mismatch lie, and whether they fill shards of the tensor.
namespace rankwise::tensor {

/// Positions `begin` to `end` of one dimension, without `end`.
struct Interval {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};
using Runs = std::vector<Interval>;

/// The positions of a dimension that hold wrong elements. Inner borders are as coarse as the flags.
Runs runs_of(const AxisMask& mask);

std::int64_t length_of(std::span<const Interval> runs);

/// The first kMaxNamed runs, as "0-3, 7".
inline constexpr size_t kMaxNamed = 4;
std::string name_first_runs(const Runs& runs);

struct Region {
  std::string text;
  std::string shards;  ///< "shard 1 of 4 along dimension 0", if the wrong elements mostly fill just those shards.
  bool solid = false;  ///< The wrong elements fill most of a part that has a simple description.
  bool block = false;  ///< The wrong elements fill one box, which may be the whole tensor.
};

Region locate(const Evidence& evidence);

}  // namespace rankwise::tensor
