#pragma once

#include "runtime/trainer/context.hpp"

// Blocking collectives on one tensor. They cost nothing in a group of one.
namespace rankwise::parallel {

void broadcast(const Group& group, const at::Tensor& tensor, int root = 0);
void all_reduce(const Group& group, const at::Tensor& tensor, c10d::ReduceOp::RedOpType op = c10d::ReduceOp::SUM);

/// The ranks' tensors joined along `dim`, in which rank r has `sizes[r]`. In a group of one it is `own` itself.
at::Tensor all_gather(const Group& group, const at::Tensor& own, std::int64_t dim, const Sizes& sizes);

/// The same for ranks that hold equal runs of blocks. `widths` has one entry for each block of all ranks.
at::Tensor all_gather_blocks(const Group& group, const Tensors& own, std::int64_t dim, const Sizes& widths);

/// Every rank's numbers, one rank after another.
Sizes all_gather(const Group& group, const Sizes& own);

/// Every rank's text.
std::vector<std::string> all_gather(const Group& group, const std::string& own);

}  // namespace rankwise::parallel
