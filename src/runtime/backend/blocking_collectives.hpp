#pragma once

#include "rankwise/comm.hpp"

// Blocking collectives on one tensor or value. In a group of one they do not communicate.
namespace rankwise::runtime {

using Sizes = std::vector<std::int64_t>;
using Tensors = std::vector<at::Tensor>;

void broadcast(const Group& group, const at::Tensor& tensor, int root = 0);
void all_reduce(const Group& group, const at::Tensor& tensor, c10d::ReduceOp::RedOpType op = c10d::ReduceOp::SUM);

/// Joins the ranks' tensors along `dim`, in which rank r has `sizes[r]`. In a group of one, returns `own` itself.
at::Tensor all_gather(const Group& group, const at::Tensor& own, std::int64_t dim, const Sizes& sizes);

/// Joins the blocks of ranks that hold equally many. `widths` has one entry for each block of all ranks.
at::Tensor all_gather_blocks(const Group& group, const Tensors& own, std::int64_t dim, const Sizes& widths);

/// Every rank's numbers, one rank after another.
Sizes all_gather(const Group& group, const Sizes& own);

std::vector<std::string> all_gather(const Group& group, const std::string& own);

}  // namespace rankwise::runtime
