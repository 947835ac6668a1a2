#pragma once

#include "check/align/tensor_pair.hpp"

// Measures the shards of a pair whose sketches may share rows or columns of the reference's.
namespace rankwise::check {

/// One for each of the pair's shards. Nothing if sketches cannot tell. `reference` has the pair's.
std::optional<std::vector<tensor::Distance>> distances_of_shards(const TensorPair& pair, const StoredValues& reference);

/// What `shard` adds to the lines of `reference`.
tensor::SketchPart part_of(const Shard& shard, const tensor::Sketch& reference);

}  // namespace rankwise::check
