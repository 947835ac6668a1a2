#include <fmt/format.h>

#include <bit>

#include "comm/fold.hpp"
#include "rankwise/comm.hpp"

namespace rankwise {
namespace {

using Sizes = std::vector<std::int64_t>;

/// The sizes of the largest whole subtrees that make up a run of leaves, from the left.
Sizes subtrees_of(std::int64_t first, std::int64_t leaves) {
  Sizes sizes;
  while (leaves > 0) {
    const std::uint64_t longest = std::bit_floor(static_cast<std::uint64_t>(leaves));
    sizes.push_back(std::int64_t{1} << std::countr_zero(static_cast<std::uint64_t>(first) | longest));
    first += sizes.back();
    leaves -= sizes.back();
  }
  return sizes;
}

Sizes even_parts(std::int64_t count, int ranks) {
  Sizes sizes(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    sizes[rank] = (count / ranks) + (rank < count % ranks ? 1 : 0);
  }
  return sizes;
}

/// As bytes, since not every backend takes every dtype.
at::Tensor all_to_all(c10d::Backend& group, const at::Tensor& input, Sizes sent, Sizes received) {
  at::Tensor output = at::empty({std::reduce(received.begin(), received.end())}, input.options());
  for (Sizes* sizes : {&sent, &received}) {
    std::ranges::for_each(*sizes, [&](std::int64_t& size) { size *= input.element_size(); });
  }
  at::Tensor input_bytes = input.view(at::kByte);
  at::Tensor output_bytes = output.view(at::kByte);
  group.alltoall_base(output_bytes, input_bytes, received, sent)->wait();
  return output;
}

}  // namespace

TreeSum::TreeSum(Group group, std::int64_t leaves) : group_(std::move(group)) {
  TORCH_CHECK_VALUE(group_, "TreeSum: the group is null, as for a rank that is not in a subgroup");
  TORCH_CHECK_VALUE(leaves > 0 && leaves % group_->getSize() == 0,
                    fmt::format("TreeSum: {} ranks cannot hold equal shares of {} leaves", group_->getSize(), leaves));
  share_ = leaves / group_->getSize();
}

void TreeSum::push(std::vector<Subtree>& subtrees, Subtree subtree) {
  subtrees.push_back(std::move(subtree));
  while (subtrees.size() > 1) {
    Subtree& left = subtrees[subtrees.size() - 2];
    if (left.leaves != subtrees.back().leaves || left.first % (2 * left.leaves) != 0) {
      return;
    }
    left.sum.add_(subtrees.back().sum);
    left.leaves *= 2;
    subtrees.pop_back();
  }
}

void TreeSum::add(const at::Tensor& leaf) {
  TORCH_CHECK_VALUE(added_ < share_,
                    fmt::format("TreeSum: rank {} has already added its {} leaves", group_->getRank(), share_));
  TORCH_CHECK_VALUE(leaf.defined() && leaf.layout() == at::kStrided, "TreeSum: a leaf must be a dense tensor");
  if (added_ > 0) {
    const at::Tensor& first = subtrees_.front().sum;
    TORCH_CHECK_VALUE(leaf.sizes() == first.sizes() && leaf.scalar_type() == dtype_ && leaf.device() == first.device(),
                      "TreeSum: leaf ", added_, " is ", leaf.scalar_type(), leaf.sizes(), " on ", leaf.device(),
                      ", and the first was ", dtype_, first.sizes(), " on ", first.device());
  }
  dtype_ = leaf.scalar_type();
  const std::int64_t index = (group_->getRank() * share_) + added_++;
  if (added_ > 1 && index % 2 == 1) {
    // Its sibling is there to take it, so it needs no copy of its own.
    return push(subtrees_, {index, 1, leaf.detach().to(comm::widened(dtype_))});
  }
  push(subtrees_, {index, 1, leaf.detach().to(comm::widened(dtype_), false, true, at::MemoryFormat::Contiguous)});
}

std::vector<TreeSum::Subtree> TreeSum::take_subtrees() {
  TORCH_CHECK_VALUE(added_ == share_,
                    fmt::format("TreeSum: rank {} has added {} of its {} leaves", group_->getRank(), added_, share_));
  added_ = 0;
  return std::exchange(subtrees_, {});
}

// Then each rank has one subtree, and the backend's own tree over the ranks is the rest of this one.
bool TreeSum::is_tree_over_ranks() const {
  return std::has_single_bit(static_cast<std::uint64_t>(share_)) && group_->getBackendName() == "rankwise";
}

// Each rank sends every other the part that it is to sum, of each of its subtrees.
at::Tensor TreeSum::sum_own_part(const std::vector<Subtree>& subtrees, const Sizes& sizes) {
  const int ranks = group_->getSize();
  const std::int64_t own = sizes[group_->getRank()];
  std::vector<at::Tensor> outgoing;
  Sizes sent;
  Sizes received;
  for (std::int64_t rank = 0, offset = 0; rank < ranks; offset += sizes[rank++]) {
    for (const Subtree& subtree : subtrees) {
      outgoing.push_back(subtree.sum.view(-1).narrow(0, offset, sizes[rank]));
    }
    sent.push_back(sizes[rank] * std::ssize(subtrees));
    received.push_back(own * std::ssize(subtrees_of(rank * share_, share_)));
  }
  const at::Tensor incoming = all_to_all(*group_, at::cat(outgoing), sent, received);

  std::vector<Subtree> tree;
  std::int64_t first = 0;
  std::int64_t offset = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    for (const std::int64_t leaves : subtrees_of(first, share_)) {
      push(tree, {first, leaves, incoming.narrow(0, offset, own)});
      first += leaves;
      offset += own;
    }
  }
  // What is left are the left subtrees along the tree's right edge.
  for (; tree.size() > 1; tree.pop_back()) {
    tree[tree.size() - 2].sum.add_(tree.back().sum);
  }
  return tree.front().sum.to(dtype_, false, true);
}

at::Tensor TreeSum::all_reduce() {
  const std::vector<Subtree> subtrees = take_subtrees();
  std::vector sums{subtrees.front().sum};
  if (is_tree_over_ranks()) {
    group_->allreduce(sums, {.asyncOp = false})->wait();
    return sums.front().to(dtype_);
  }
  const int ranks = group_->getSize();
  const Sizes sizes = even_parts(sums.front().numel(), ranks);
  const at::Tensor own = sum_own_part(subtrees, sizes);
  return all_to_all(*group_, own.repeat({ranks}), Sizes(ranks, own.numel()), sizes).view(sums.front().sizes());
}

at::Tensor TreeSum::reduce_scatter() {
  TORCH_CHECK_VALUE(subtrees_.empty() || subtrees_.front().sum.dim() > 0, "TreeSum: a scalar has no rows to scatter");
  const std::vector<Subtree> subtrees = take_subtrees();
  const at::Tensor& whole = subtrees.front().sum;
  std::vector<std::vector<at::Tensor>> parts{whole.tensor_split(group_->getSize())};
  const at::Tensor& own = parts.front()[group_->getRank()];
  if (is_tree_over_ranks()) {
    std::vector sums{at::empty_like(own)};
    group_->reduce_scatter(sums, parts, {.asyncOp = false})->wait();
    return sums.front().to(dtype_);
  }
  Sizes sizes;
  std::ranges::transform(parts.front(), std::back_inserter(sizes), &at::Tensor::numel);
  return sum_own_part(subtrees, sizes).view(own.sizes());
}

}  // namespace rankwise
