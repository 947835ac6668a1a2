#include "rankwise/dtensor.hpp"

#include <fmt/ranges.h>

#include "runtime/mesh/context.hpp"

namespace rankwise {

using namespace runtime;

namespace {

using Placements = std::vector<DTensor::Placement>;

Sizes chunks(std::int64_t count, int ranks) {
  const std::int64_t full = (count + ranks - 1) / ranks;
  Sizes sizes(ranks);
  std::ranges::generate(sizes, [&] { return std::exchange(count, count - std::min(count, full)) - count; });
  return sizes;
}

std::optional<std::int64_t> sharded_dim(const DTensor::Placement& placement) {
  const auto* shard = std::get_if<Shard>(&placement);
  return shard == nullptr ? std::nullopt : std::optional(shard->dim);
}

Placements normalised(Placements placements, const MeshContext& mesh, at::IntArrayRef shape) {
  mesh.refuse_if(placements.size() != mesh.groups.size(), "DTensor",
                 "expected {} placements, one for each dimension of the mesh, got {}", mesh.groups.size(),
                 placements.size());
  const auto dims = std::ssize(shape);
  for (DTensor::Placement& placement : placements) {
    if (const auto dim = sharded_dim(placement)) {
      mesh.refuse_if(*dim < -dims || *dim >= dims, "DTensor", "cannot shard dimension {} of a tensor of shape {}", *dim,
                     shape.vec());
      placement = Shard{(*dim + dims) % dims};
    }
  }
  return placements;
}

/// The local shape under the mesh's first `count` dimensions. A later dimension cuts the chunk of an earlier one.
Sizes shape_after(size_t count, const Placements& placements, const MeshContext& mesh, Sizes shape) {
  for (size_t i = 0; i < count; ++i) {
    if (const auto dim = sharded_dim(placements[i])) {
      shape[*dim] = chunks(shape[*dim], mesh.groups[i]->getSize())[mesh.groups[i]->getRank()];
    }
  }
  return shape;
}

/// Converts replicated or partial values to the placement `target`.
at::Tensor place(at::Tensor local, bool is_partial, const DTensor::Placement& target, const Group& group) {
  if (const auto dim = sharded_dim(target)) {
    std::vector<Tensors> parts{local.split_with_sizes(chunks(local.size(*dim), group->getSize()), *dim)};
    Tensors own{parts.front()[group->getRank()].clone(at::MemoryFormat::Contiguous)};
    if (is_partial) {
      group->reduce_scatter(own, parts, {.asyncOp = false})->wait();
    }
    return own.front();
  }
  if (is_partial) {
    local = local.clone(at::MemoryFormat::Contiguous);
    all_reduce(group, local);
    return local;
  }
  return group->getRank() == 0 ? local : at::zeros_like(local);
}

}  // namespace

DTensor::DTensor(const at::Tensor& local, Mesh mesh, Placements placements, at::IntArrayRef shape)
    : local_(local.detach()), mesh_(std::move(mesh)), shape_(shape.vec()) {
  const MeshContext& context = *MeshContext::of(mesh_);
  placements_ = normalised(std::move(placements), context, shape);
  const Sizes expected = shape_after(placements_.size(), placements_, context, shape_);
  context.refuse_if(local_.sizes() != expected, "DTensor",
                    "this rank's part of a tensor of shape {} has shape {}, got {}", shape_, expected,
                    local_.sizes().vec());
}

DTensor DTensor::distribute(const at::Tensor& whole, const Mesh& mesh, Placements placements) {
  const MeshContext& context = *MeshContext::of(mesh);
  placements = normalised(std::move(placements), context, whole.sizes());
  const at::Tensor copy = whole.detach().clone(at::MemoryFormat::Contiguous);
  context.broadcast(copy);
  return DTensor(copy, mesh, Placements(placements.size()), whole.sizes()).redistribute(placements);
}

DTensor DTensor::redistribute(Placements placements) const {
  const MeshContext& mesh = *MeshContext::of(mesh_);
  const Placements target = normalised(std::move(placements), mesh, shape_);
  Placements now = placements_;
  at::Tensor local = local_;
  // A Shard must be gathered if it changes, or if an outer Shard of the same dimension is added or removed.
  for (size_t i = now.size(); i-- > 0;) {
    const auto dim = sharded_dim(now[i]);
    bool stays = now[i] == target[i];
    for (size_t outer = 0; outer < i; ++outer) {
      stays = stays && (sharded_dim(now[outer]) == dim) == (sharded_dim(target[outer]) == dim);
    }
    if (dim && !stays) {
      const std::int64_t length = shape_after(i, now, mesh, shape_)[*dim];
      local = all_gather(mesh.groups[i], local, *dim, chunks(length, mesh.groups[i]->getSize()));
      now[i] = Replicate{};
    }
  }
  for (size_t i = 0; i < now.size(); ++i) {
    if (now[i] != target[i]) {
      local = place(local, std::holds_alternative<Partial>(now[i]), target[i], mesh.groups[i]);
    }
  }
  return {local, mesh_, target, shape_};
}

at::Tensor DTensor::gather() const { return redistribute(Placements(placements_.size())).local(); }

}  // namespace rankwise
