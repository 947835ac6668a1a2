#pragma once

#include "operators/judge/ledger.hpp"
#include "tensor/aten/storages.hpp"

namespace rankwise::operators {

/// Logs the results of the operators of a forward pass, and which of them read which. Not thread-safe.
class ModuleTrace {
 public:
  /// `result` is as Interpreter::traced_place returns it.
  void add(Ledger& ledger, const std::string& name, TracedResult result, const std::vector<at::Tensor>& inputs,
           const std::vector<at::Tensor>& outputs);

 private:
  tensor::ByStorage<int> writers_;
  int results_ = 0;
};

}  // namespace rankwise::operators
