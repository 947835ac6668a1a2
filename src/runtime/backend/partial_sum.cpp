#include "runtime/backend/partial_sum.hpp"

#include <fmt/format.h>

#include <bit>

#include "runtime/backend/tensor_reduce.hpp"

namespace rankwise::runtime {
namespace {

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

/// Sends bytes, since not every backend takes every dtype.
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

bool is_exclusive(const at::Tensor& tensor) {
  return tensor.use_count() == 1 && tensor.storage().use_count() == 1 && tensor.is_contiguous() &&
         tensor.storage().nbytes() == tensor.nbytes() && tensor.scalar_type() == widened(tensor.scalar_type());
}

void make_exclusive(at::Tensor& tensor) {
  if (!is_exclusive(tensor)) {
    tensor = tensor.to(widened(tensor.scalar_type()), false, true, at::MemoryFormat::Contiguous);
  }
}

void add_into(at::Tensor& left, at::Tensor right) {
  if (!is_exclusive(left) && is_exclusive(right)) {
    std::swap(left, right);
  }
  if (!is_exclusive(left) && left.scalar_type() == widened(left.scalar_type())) {
    left = left.add(right).contiguous();
  } else {
    make_exclusive(left);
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

// With all leaves added, `subtrees` are the left children along the tree's right edge, so they add up from the right.
at::Tensor PartialSum::root_of(std::vector<Subtree> subtrees) {
  for (; subtrees.size() > 1; subtrees.pop_back()) {
    add_into(subtrees[subtrees.size() - 2].sum, std::move(subtrees.back().sum));
  }
  make_exclusive(subtrees.front().sum);
  return std::move(subtrees.front().sum);
}

void PartialSum::add(at::Tensor sum, std::int64_t leaves) {
  push(subtrees_, {std::exchange(next_, next_ + leaves), leaves, std::move(sum)});
}

void PartialSum::detach() { std::ranges::for_each(subtrees_, make_exclusive, &Subtree::sum); }

// True if each rank has one subtree, so that the backend's tree over the ranks completes this tree.
bool PartialSum::is_tree_over_ranks() const {
  return std::has_single_bit(static_cast<std::uint64_t>(leaves_per_rank_)) && group_->getBackendName() == "rankwise";
}

// Each rank sends every other rank that rank's part of each of its subtrees.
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
    received.push_back(own * std::ssize(subtrees_of(rank * leaves_per_rank_, leaves_per_rank_)));
  }
  const at::Tensor incoming = all_to_all(*group_, at::cat(outgoing), sent, received);

  std::vector<Subtree> tree;
  std::int64_t first = 0;
  std::int64_t offset = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    for (const std::int64_t leaves : subtrees_of(first, leaves_per_rank_)) {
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
  const at::Tensor& like = subtrees_.front().sum;
  const Sizes sizes = even_split(like.numel(), ranks);
  const at::Tensor own = sum_own_part(sizes);
  return {all_to_all(*group_, own.repeat({ranks}), Sizes(ranks, own.numel()), sizes).view(like.sizes())};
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
  return sum_own_part(c10::fmap(parts.front(), std::mem_fn(&at::Tensor::numel))).view(own.sizes());
}

}  // namespace rankwise::runtime

namespace rankwise {

TreeSum::TreeSum(Group group, std::int64_t leaves) : group_(std::move(group)) {
  TORCH_CHECK_VALUE(group_, "TreeSum: the group is null, as for a rank that is not in a subgroup");
  TORCH_CHECK_VALUE(leaves > 0 && leaves % group_->getSize() == 0,
                    fmt::format("TreeSum: {} ranks cannot hold equal shares of {} leaves", group_->getSize(), leaves));
  leaves_per_rank_ = leaves / group_->getSize();
}

TreeSum::TreeSum(TreeSum&&) noexcept = default;
TreeSum& TreeSum::operator=(TreeSum&&) noexcept = default;
TreeSum::~TreeSum() = default;

void TreeSum::add(const at::Tensor& leaf) {
  TORCH_CHECK_VALUE(added_ < leaves_per_rank_, fmt::format("TreeSum: rank {} has already added its {} leaves",
                                                           group_->getRank(), leaves_per_rank_));
  TORCH_CHECK_VALUE(leaf.defined() && leaf.layout() == at::kStrided, "TreeSum: a leaf must be a dense tensor");
  if (added_ == 0) {
    sum_ = std::make_unique<runtime::PartialSum>(group_, leaves_per_rank_ * group_->getSize());
    shape_ = leaf.sizes().vec();
    dtype_ = leaf.scalar_type();
    device_ = leaf.device();
  }
  TORCH_CHECK_VALUE(leaf.sizes() == shape_ && leaf.scalar_type() == dtype_ && leaf.device() == device_,
                    "TreeSum: leaf ", added_, " is ", leaf.scalar_type(), leaf.sizes(), " on ", leaf.device(),
                    ", and the first was ", dtype_, at::IntArrayRef(shape_), " on ", device_);
  ++added_;
  sum_->add(leaf.detach());
  sum_->detach();
}

std::unique_ptr<runtime::PartialSum> TreeSum::take() {
  TORCH_CHECK_VALUE(added_ == leaves_per_rank_, fmt::format("TreeSum: rank {} has added {} of its {} leaves",
                                                            group_->getRank(), added_, leaves_per_rank_));
  added_ = 0;
  return std::move(sum_);
}

at::Tensor TreeSum::all_reduce() { return take()->all_reduce().to(dtype_); }

at::Tensor TreeSum::reduce_scatter() {
  TORCH_CHECK_VALUE(added_ == 0 || !shape_.empty(), "TreeSum: a scalar has no rows to scatter");
  return take()->reduce_scatter().to(dtype_);
}

}  // namespace rankwise
