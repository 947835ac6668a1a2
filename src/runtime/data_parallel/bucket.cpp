#include "runtime/data_parallel/bucket.hpp"

#include <torch/csrc/autograd/function_hook.h>

#include <set>

namespace rankwise::runtime {
namespace {

struct ReadyHook final : torch::autograd::PostAccumulateGradHook {
  ReadyHook(std::weak_ptr<Bucket> owner, size_t member) : bucket(std::move(owner)), index(member) {}

  void operator()(const at::Tensor& /*tensor*/) override {
    if (const auto alive = bucket.lock()) {
      alive->gradients.mark_ready(index);
    }
  }

  std::weak_ptr<Bucket> bucket;
  size_t index;
};

}  // namespace

std::shared_ptr<Bucket> Bucket::make(std::vector<FlatShard::Member> members, at::ScalarType compute,
                                     at::ScalarType reduce_dtype, std::shared_ptr<MeshContext> mesh) {
  const NoGradScope no_grad;
  auto bucket = std::make_shared<Bucket>(FlatShard(std::move(members), std::move(mesh)), compute, reduce_dtype);
  for (size_t i = 0; const FlatShard::Member& member : bucket->flat.members()) {
    torch::autograd::impl::set_post_acc_grad_hooks(member.block->tensor, std::make_unique<ReadyHook>(bucket, i++));
    member.block->bucket = bucket;
  }
  return bucket;
}

Buckets buckets_of(const std::vector<NamedParameter>& parameters) {
  Buckets buckets;
  std::set<std::shared_ptr<Bucket>> seen;
  for (const NamedParameter& named : parameters) {
    for (const Block& block : named.parameter->blocks) {
      if (seen.insert(block.bucket.lock()).second) {
        buckets.push_back(block.bucket.lock());
      }
    }
  }
  std::ranges::reverse(buckets);
  return buckets;
}

}  // namespace rankwise::runtime
