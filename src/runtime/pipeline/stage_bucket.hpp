#pragma once

#include "runtime/data_parallel/bucket.hpp"

// How the stages of a pipeline share buckets and their gradients.
namespace rankwise::runtime {

/// Keeps a bucket's memory on only those ranks along "pp" whose layers use it. With tied weights there are several.
class StageBucket {
 public:
  explicit StageBucket(FlatShard& flat) : flat_(flat) {}

  /// Every rank along "pp" must call it. The first call frees the memory on all ranks but `rank`, and a later one
  /// copies the values to `rank`.
  void place_on(int rank);

 private:
  FlatShard& flat_;
  std::vector<int> ranks_;
};

/// Gives each tied block the sum of all its layers' gradients, added from the first layer on. Every rank that has the
/// block computes that sum, so the copies stay equal.
void sum_tied_gradients(TiedGradients tied, const std::vector<NamedParameter>& parameters, const MeshContext& mesh);

}  // namespace rankwise::runtime
