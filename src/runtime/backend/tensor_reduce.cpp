#include "runtime/backend/tensor_reduce.hpp"

#include <ATen/ops/full.h>

#include <limits>

#include "runtime/backend/shm/reduce.hpp"

namespace rankwise::runtime {
namespace {

at::Tensor combine(const at::Tensor& left, const at::Tensor& right, Reduction reduction) {
  switch (reduction) {
    case Reduction::kProduct:
      return left.mul(right);
    // `where`, because `minimum` and `maximum` do not specify which of two zeros wins.
    case Reduction::kMin:
      return right.where(right.lt(left).logical_or(right.isnan()), left);
    case Reduction::kMax:
      return right.where(right.gt(left).logical_or(right.isnan()), left);
    case Reduction::kAnd:
      return left.bitwise_and(right);
    case Reduction::kOr:
      return left.bitwise_or(right);
    case Reduction::kXor:
      return left.bitwise_xor(right);
    default:
      return left.is_sparse() ? left.add(right).coalesce() : left.add(right);
  }
}

at::Tensor subtree(std::span<const at::Tensor> leaves, size_t first, size_t count, Reduction reduction,
                   std::span<const double> factors) {
  if (count == 1) {
    const at::Tensor wide = leaves[first].to(widened(leaves[first].scalar_type()));
    return reduction == Reduction::kPremultipliedSum ? wide.mul(factors[first]) : wide;
  }
  const size_t left = left_leaves(count);
  return combine(subtree(leaves, first, left, reduction, factors),
                 subtree(leaves, first + left, count - left, reduction, factors), reduction);
}

}  // namespace

at::ScalarType widened(at::ScalarType dtype) {
  if (dtype == at::kComplexHalf) {
    return at::kComplexFloat;
  }
  return at::isFloatingType(dtype) && dtype != at::kDouble ? at::kFloat : dtype;
}

at::Tensor reduce_tensors(std::span<const at::Tensor> leaves, Reduction reduction, std::span<const double> factors) {
  at::Tensor root = subtree(leaves, 0, leaves.size(), reduction, factors);
  const auto count = static_cast<std::int64_t>(leaves.size());
  if (reduction == Reduction::kAverage && (root.is_floating_point() || root.is_complex())) {
    // Given a plain number, CUDA would multiply by its reciprocal.
    root = root.div(at::full({}, count, root.options().layout(at::kStrided)));
  } else if (reduction == Reduction::kAverage) {
    root = root.to(at::kLong).div(count, "trunc");
  }
  root = root.to(leaves.front().scalar_type());
  if (root.is_floating_point() && !root.is_sparse()) {
    root = root.masked_fill(root.isnan(), std::numeric_limits<double>::quiet_NaN());
  }
  return root;
}

}  // namespace rankwise::runtime
