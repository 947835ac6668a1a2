#include "runtime/data_parallel/reducer.hpp"

namespace rankwise::runtime {

void Reducer::begin(bool is_last_microbatch) {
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

void Reducer::end() {
  std::ranges::for_each(buckets_, &GradientBucket::reduce, &Bucket::gradients);
  has_ended_ = true;
  if (!any_sharded(buckets_)) {
    all_reduce_ready_buckets();
  }
}

void Reducer::wait_reduce_scatter() {
  for (const std::shared_ptr<Bucket>& bucket : buckets_) {
    if (GradientSum* sum = bucket->gradients.sum_of(layer_)) {
      sum->wait_reduce_scatter();
    }
  }
  all_reduce_ready_buckets();
}

// Buckets may become ready in another order on each rank, as when one leaves a parameter unused. All ranks start their
// all-reduces in the order of `buckets_`.
void Reducer::all_reduce_ready_buckets() {
  for (; is_last_microbatch_ && next_ < buckets_.size() && (has_ended_ || buckets_[next_]->gradients.is_ready());
       ++next_) {
    if (GradientSum* sum = buckets_[next_]->gradients.sum_of(layer_)) {
      sum->start_all_reduce();
    }
  }
}

}  // namespace rankwise::runtime
