#include "runtime/backend/blocking_collectives.hpp"

#include <numeric>

namespace rankwise::runtime {

void broadcast(const Group& group, const at::Tensor& tensor, int root) {
  if (Tensors tensors{tensor}; group->getSize() > 1) {
    group->broadcast(tensors, {.rootRank = root, .asyncOp = false})->wait();
  }
}

void all_reduce(const Group& group, const at::Tensor& tensor, c10d::ReduceOp::RedOpType op) {
  if (Tensors tensors{tensor}; group->getSize() > 1) {
    group->allreduce(tensors, {.reduceOp = op, .asyncOp = false})->wait();
  }
}

at::Tensor all_gather(const Group& group, const at::Tensor& own, std::int64_t dim, const Sizes& sizes) {
  if (group->getSize() == 1) {
    return own;
  }
  Sizes shape = own.sizes().vec();
  shape[c10::maybe_wrap_dim(dim, own.dim())] = std::reduce(sizes.begin(), sizes.end());
  at::Tensor whole = own.new_empty(shape);
  std::vector<Tensors> outputs{whole.split_with_sizes(sizes, dim)};
  Tensors inputs{own};
  group->allgather(outputs, inputs, {.asyncOp = false})->wait();
  return whole;
}

at::Tensor all_gather_blocks(const Group& group, const Tensors& own, std::int64_t dim, const Sizes& widths) {
  Sizes per_rank(group->getSize());
  for (size_t block = 0; block < widths.size(); ++block) {
    per_rank[block / own.size()] += widths[block];
  }
  return all_gather(group, at::cat(own, dim), dim, per_rank);
}

Sizes all_gather(const Group& group, const Sizes& own) {
  const at::Tensor all = all_gather(group, at::tensor(own), 0, Sizes(group->getSize(), std::ssize(own)));
  return {all.const_data_ptr<std::int64_t>(), all.const_data_ptr<std::int64_t>() + all.numel()};
}

std::vector<std::string> all_gather(const Group& group, const std::string& own) {
  const Sizes lengths = all_gather(group, Sizes{std::ssize(own)});
  const at::Tensor all = all_gather(group, at::tensor(std::vector<std::uint8_t>(own.begin(), own.end())), 0, lengths);
  return c10::fmap(all.split_with_sizes(lengths), [](const at::Tensor& text) {
    const auto* bytes = text.const_data_ptr<std::uint8_t>();
    return std::string(bytes, bytes + text.numel());
  });
}

}  // namespace rankwise::runtime
