#include <fmt/format.h>

#include "rankwise/comm.hpp"
#include "runtime/backend/partial_sum.hpp"

namespace rankwise {

TreeSum::TreeSum(Group group, std::int64_t leaves) : group_(std::move(group)) {
  TORCH_CHECK_VALUE(group_, "TreeSum: the group is null, as for a rank that is not in a subgroup");
  TORCH_CHECK_VALUE(leaves > 0 && leaves % group_->getSize() == 0,
                    fmt::format("TreeSum: {} ranks cannot hold equal shares of {} leaves", group_->getSize(), leaves));
  share_ = leaves / group_->getSize();
}

TreeSum::TreeSum(TreeSum&&) noexcept = default;
TreeSum& TreeSum::operator=(TreeSum&&) noexcept = default;
TreeSum::~TreeSum() = default;

void TreeSum::add(const at::Tensor& leaf) {
  TORCH_CHECK_VALUE(added_ < share_,
                    fmt::format("TreeSum: rank {} has already added its {} leaves", group_->getRank(), share_));
  TORCH_CHECK_VALUE(leaf.defined() && leaf.layout() == at::kStrided, "TreeSum: a leaf must be a dense tensor");
  if (added_ == 0) {
    sum_ = std::make_unique<comm::PartialSum>(group_, share_ * group_->getSize());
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

std::unique_ptr<comm::PartialSum> TreeSum::take() {
  TORCH_CHECK_VALUE(added_ == share_,
                    fmt::format("TreeSum: rank {} has added {} of its {} leaves", group_->getRank(), added_, share_));
  added_ = 0;
  return std::move(sum_);
}

at::Tensor TreeSum::all_reduce() { return take()->all_reduce().to(dtype_); }

at::Tensor TreeSum::reduce_scatter() {
  TORCH_CHECK_VALUE(added_ == 0 || !shape_.empty(), "TreeSum: a scalar has no rows to scatter");
  return take()->reduce_scatter().to(dtype_);
}

}  // namespace rankwise
