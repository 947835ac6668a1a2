#include "runtime/trainer/reducer.hpp"

namespace rankwise::parallel {

void Reducer::begin(bool is_last_turn) {
  is_last_turn_ = is_last_turn;
  has_ended_ = false;
  for (const std::shared_ptr<Bucket>& bucket : buckets_) {
    // The Gatherer submits those that are sharded, at points that are the same on all ranks.
    bucket->begin_backward(layer_, [this, own = bucket.get()] {
      if (!own->is_sharded()) {
        own->submit();
        advance();
      }
    });
  }
}

void Reducer::end() {
  std::ranges::for_each(buckets_, &Bucket::submit);
  has_ended_ = true;
  if (std::ranges::none_of(buckets_, &Bucket::is_sharded)) {
    advance();
  }
}

void Reducer::settle() {
  for (const std::shared_ptr<Bucket>& bucket : buckets_) {
    if (Reduction* reduction = bucket->reduction(layer_)) {
      reduction->settle();
    }
  }
  advance();
}

// Ranks may complete their buckets in different orders, as when one leaves a parameter unused. They reduce them in one.
void Reducer::advance() {
  for (; is_last_turn_ && combined_ < buckets_.size() && (has_ended_ || buckets_[combined_]->is_complete());
       ++combined_) {
    if (Reduction* reduction = buckets_[combined_]->reduction(layer_)) {
      reduction->combine_replicas();
    }
  }
}

}  // namespace rankwise::parallel
