#pragma once

#include "runtime/trainer/bucket.hpp"

namespace rankwise::parallel {

/// Sends on their way the gradients of one step's backward passes, through a whole model or one layer of a pipeline.
class Reducer {
 public:
  Reducer(std::vector<std::shared_ptr<Bucket>> buckets, int layer) : buckets_(std::move(buckets)), layer_(layer) {}

  /// The Reducer must not move until `end`.
  void begin(bool is_last_turn);
  void end();

  /// Waits until the microbatch's gradients have reached their shards' owners.
  void settle();

 private:
  void advance();

  std::vector<std::shared_ptr<Bucket>> buckets_;
  int layer_;
  size_t combined_ = 0;
  bool is_last_turn_ = false;
  bool has_ended_ = false;
};

}  // namespace rankwise::parallel
