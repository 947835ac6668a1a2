// Exposes the C++ interface to the conformance suite, which is in Python.
#include <pybind11/chrono.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "rankwise/comm.hpp"
#include "runtime/backend/tensor_reduce.hpp"

namespace {

using rankwise::Group;

at::Tensor tree_sum(const Group& group, const std::vector<at::Tensor>& own, bool scatter) {
  rankwise::TreeSum sum(group, std::ssize(own) * group->getSize());
  for (const at::Tensor& leaf : own) {
    sum.add(leaf);
  }
  return scatter ? sum.reduce_scatter() : sum.all_reduce();
}

at::Tensor reduce_tensors(const std::vector<at::Tensor>& leaves, const std::string& name,
                          const std::vector<double>& factors) {
  std::uint8_t number = 0;
  while (rankwise::runtime::name_of(rankwise::runtime::Reduction{number}) != name) {
    ++number;
  }
  return rankwise::runtime::reduce_tensors(leaves, rankwise::runtime::Reduction{number}, factors);
}

}  // namespace

PYBIND11_MODULE(comm_probe, module) {
  module.def("join", torch::wrap_pybind_function_no_gil(rankwise::join));
  module.def("subgroup", torch::wrap_pybind_function_no_gil(rankwise::subgroup));
  module.def("tree_sum", torch::wrap_pybind_function_no_gil(tree_sum));
  module.def("reduce_tensors", torch::wrap_pybind_function_no_gil(reduce_tensors));
}
