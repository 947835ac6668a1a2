#pragma once

#include "runtime/data_parallel/bucket.hpp"

namespace rankwise::runtime {

/// Starts the reductions of one step's backward passes, through a whole model or one layer of a pipeline.
class Reducer {
 public:
  Reducer(Buckets buckets, int layer) : buckets_(std::move(buckets)), layer_(layer) {}

  /// The Reducer must not move until `end`.
  void begin(bool is_last_microbatch);
  void end();

  /// Waits until the microbatch's gradients have reached their shards' owners.
  void wait_reduce_scatter();

 private:
  void all_reduce_ready_buckets();

  Buckets buckets_;
  int layer_;
  size_t next_ = 0;  ///< The first bucket whose all-reduce has not started.
  bool is_last_microbatch_ = false;
  bool has_ended_ = false;
};

}  // namespace rankwise::runtime
