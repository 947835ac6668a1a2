#include "runtime/backend/partial_sum.hpp"

#include <bit>

#include "runtime/backend/fold.hpp"

namespace rankwise::comm {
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

bool is_own(const at::Tensor& tensor) {
  return tensor.use_count() == 1 && tensor.storage().use_count() == 1 && tensor.is_contiguous() &&
         tensor.storage().nbytes() == tensor.nbytes() && tensor.scalar_type() == widened(tensor.scalar_type());
}

void make_own(at::Tensor& tensor) {
  if (!is_own(tensor)) {
    tensor = tensor.to(widened(tensor.scalar_type()), false, true, at::MemoryFormat::Contiguous);
  }
}

void add_into(at::Tensor& left, at::Tensor right) {
  if (!is_own(left) && is_own(right)) {
    std::swap(left, right);
  }
  if (!is_own(left) && left.scalar_type() == widened(left.scalar_type())) {
    left = left.add(right).contiguous();
  } else {
    make_own(left);
    left.add_(right);
  }
}

}  // namespace

Sizes even_split(std::int64_t count, std::int64_t parts) {
  Sizes sizes(parts, count / parts);
  std::fill_n(sizes.begin(), count % parts, (count / parts) + 1);
  return sizes;
}

at::Tensor PartialSum::Pending::wait() && {
  if (work) {
    std::exchange(work, {})->wait();
  }
  return std::move(sum);
}

PartialSum::PartialSum(Group group, std::int64_t leaves)
    : group_(std::move(group)), share_(leaves / group_->getSize()), next_(group_->getRank() * share_) {}

void PartialSum::push(std::vector<Subtree>& subtrees, Subtree subtree) {
  subtrees.push_back(std::move(subtree));
  while (subtrees.size() > 1) {
    Subtree& left = subtrees[subtrees.size() - 2];
    if (left.leaves != subtrees.back().leaves || left.first % (2 * left.leaves) != 0) {
      return;
    }
    add_into(left.sum, std::move(subtrees.back().sum));
    left.leaves *= 2;
    subtrees.pop_back();
  }
}

// What is left of a whole tree are the left subtrees along its right edge.
at::Tensor PartialSum::root_of(std::vector<Subtree> subtrees) {
  for (; subtrees.size() > 1; subtrees.pop_back()) {
    add_into(subtrees[subtrees.size() - 2].sum, std::move(subtrees.back().sum));
  }
  make_own(subtrees.front().sum);
  return std::move(subtrees.front().sum);
}

void PartialSum::add(at::Tensor sum, std::int64_t leaves) {
  push(subtrees_, {std::exchange(next_, next_ + leaves), leaves, std::move(sum)});
}

void PartialSum::detach() { std::ranges::for_each(subtrees_, make_own, &Subtree::sum); }

// Then each rank has one subtree, and the backend's own tree over the ranks is the rest of this one.
bool PartialSum::is_tree_over_ranks() const {
  return std::has_single_bit(static_cast<std::uint64_t>(share_)) && group_->getBackendName() == "rankwise";
}

// Each rank sends every other the part that it is to sum, of each of its subtrees.
at::Tensor PartialSum::sum_own_part(const Sizes& sizes) {
  detach();
  const int ranks = group_->getSize();
  const std::int64_t own = sizes[group_->getRank()];
  std::vector<at::Tensor> outgoing;
  Sizes sent;
  Sizes received;
  for (std::int64_t rank = 0, offset = 0; rank < ranks; offset += sizes[rank++]) {
    for (const Subtree& subtree : subtrees_) {
      outgoing.push_back(subtree.sum.view(-1).narrow(0, offset, sizes[rank]));
    }
    sent.push_back(sizes[rank] * std::ssize(subtrees_));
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
  return root_of(std::move(tree));
}

PartialSum::Pending PartialSum::start_all_reduce() {
  const int ranks = group_->getSize();
  if (ranks == 1) {
    return {root_of(std::move(subtrees_))};
  }
  if (is_tree_over_ranks()) {
    std::vector sums{root_of(std::move(subtrees_))};
    return {sums.front(), group_->allreduce(sums)};
  }
  const at::Tensor& model = subtrees_.front().sum;
  const Sizes sizes = even_split(model.numel(), ranks);
  const at::Tensor own = sum_own_part(sizes);
  return {all_to_all(*group_, own.repeat({ranks}), Sizes(ranks, own.numel()), sizes).view(model.sizes())};
}

at::Tensor PartialSum::all_reduce() {
  if (group_->getSize() == 1 || !is_tree_over_ranks()) {
    return start_all_reduce().wait();
  }
  std::vector sums{root_of(std::move(subtrees_))};
  group_->allreduce(sums, {.asyncOp = false})->wait();
  return sums.front();
}

at::Tensor PartialSum::reduce_scatter() {
  if (group_->getSize() == 1) {
    return root_of(std::move(subtrees_));
  }
  detach();
  std::vector<std::vector<at::Tensor>> parts{subtrees_.front().sum.tensor_split(group_->getSize())};
  const at::Tensor& own = parts.front()[group_->getRank()];
  if (is_tree_over_ranks()) {
    std::vector sums{at::empty_like(own)};
    group_->reduce_scatter(sums, parts, {.asyncOp = false})->wait();
    return sums.front();
  }
  Sizes sizes;
  std::ranges::transform(parts.front(), std::back_inserter(sizes), &at::Tensor::numel);
  return sum_own_part(sizes).view(own.sizes());
}

}  // namespace rankwise::comm
