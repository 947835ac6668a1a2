#include "check/align/data_ranges.hpp"

#include <algorithm>
#include <set>

namespace rankwise::check {
namespace {

// What the first rank's passes of one iteration were given in the place of `like`, end to end.
std::string data_of(const Run& run, const TensorEvent& like, int iteration) {
  std::string bytes;
  for (const TensorEvent* input : run.ranks.front().data_inputs()) {
    if (input->iteration == iteration && input->model == like.model && input->slot == like.slot) {
      const tensor::Tensor values = run.open(*input);
      bytes.append(reinterpret_cast<const char*>(values.data), values.bytes());
    }
  }
  return bytes;
}

}  // namespace

bool reads_own_ranges(const Comparison& comparison) {
  const Run& actual = *comparison.actual;
  std::set<std::pair<int, std::string>> tried;
  return std::ranges::any_of(actual.ranks.front().data_inputs(), [&](const TensorEvent* input) {
    if (input->iteration != 0 || !tried.emplace(input->model, input->slot).second) {
      return false;
    }
    const std::string first = data_of(actual, *input, 0);
    const std::string second = data_of(actual, *input, 1);
    const std::string whole = data_of(*comparison.reference, *input, 0);
    // Positions and masks may be the same in every step, which shows nothing.
    return !second.empty() && second != first && whole.starts_with(first + second) &&
           whole.size() * comparison.reference->count_data_groups() == first.size() * actual.count_data_groups();
  });
}

}  // namespace rankwise::check
