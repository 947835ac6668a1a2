#pragma once

#include "runtime/data_parallel/bucket.hpp"

namespace rankwise::runtime {

/// Starts the reductions of one step's backward passes, through a whole model or one layer of a pipeline.
class Reducer {
 public:
  Reducer(Buckets buckets, int layer) : buckets_(std::move(buckets)), layer_(layer) {}

  /// The Reducer must not move until `end`.
  void begin(bool is_last_microbatch) {
    is_last_microbatch_ = is_last_microbatch;
    has_ended_ = false;
    for (const std::shared_ptr<Bucket>& bucket : buckets_) {
      // The ShardScheduler reduces sharded buckets, at points that are the same on all ranks.
      bucket->gradients.begin_backward(layer_, [this, own = bucket.get()] {
        if (!own->flat.is_sharded()) {
          own->gradients.reduce();
          all_reduce_ready_buckets();
        }
      });
    }
  }

  void end() {
    std::ranges::for_each(buckets_, &GradientBucket::reduce, &Bucket::gradients);
    has_ended_ = true;
    if (!any_sharded(buckets_)) {
      all_reduce_ready_buckets();
    }
  }

  /// Waits until the microbatch's gradients have reached their shards' owners.
  void wait_reduce_scatter() {
    for (const std::shared_ptr<Bucket>& bucket : buckets_) {
      if (GradientSum* sum = bucket->gradients.sum_of(layer_)) {
        sum->wait_reduce_scatter();
      }
    }
    all_reduce_ready_buckets();
  }

 private:
  // Buckets may become ready in another order on each rank, as when one leaves a parameter unused. All ranks start
  // their all-reduces in the order of `buckets_`.
  void all_reduce_ready_buckets() {
    for (; is_last_microbatch_ && next_ < buckets_.size() && (has_ended_ || buckets_[next_]->gradients.is_ready());
         ++next_) {
      if (GradientSum* sum = buckets_[next_]->gradients.sum_of(layer_)) {
        sum->start_all_reduce();
      }
    }
  }

  Buckets buckets_;
  int layer_;
  size_t next_ = 0;  ///< The first bucket whose all-reduce has not started.
  bool is_last_microbatch_ = false;
  bool has_ended_ = false;
};

}  // namespace rankwise::runtime
