#include "operators/judge/module_trace.hpp"

#include "operators/judge/call.hpp"
#include "operators/judge/elements.hpp"
#include "operators/judge/tuning.hpp"
#include "tensor/aten/dtype.hpp"

namespace rankwise::operators {

void ModuleTrace::add(Ledger& ledger, const std::string& name, TracedResult result,
                      const std::vector<at::Tensor>& inputs, const std::vector<at::Tensor>& outputs) {
  if (outputs.empty() || !std::ranges::all_of(outputs, is_plain)) {
    return;
  }
  result.name = name;
  result.unit = tensor::unit_roundoff(tensor::dtype_of(outputs[0].scalar_type()).value());
  for (const at::Tensor& input : inputs) {
    if (const int* writer = writers_.find(input)) {
      result.inputs.push_back(*writer);
    }
  }
  const at::Tensor wide = widened(copy_to_host(outputs[0]), /*keeps_order=*/true);
  for (const double number : numbers_of(wide)) {
    // The huge values of a mask would hide all others.
    const bool is_ordinary = std::abs(number) < tuning::kLargestSafe;
    const double value = is_ordinary ? number : 0;
    ++result.count;
    result.non_finite += is_ordinary ? 0 : 1;
    result.sum += value;
    result.magnitudes += std::abs(value);
    result.squares += value * value;
    result.fourth_powers += value * value * value * value;
  }
  ledger.add(result);
  std::ranges::for_each(outputs, [&](const at::Tensor& output) { writers_[output] = results_; });
  ++results_;
}

}  // namespace rankwise::operators
