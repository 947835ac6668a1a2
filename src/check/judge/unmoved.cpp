#include "check/judge/unmoved.hpp"

#include <algorithm>
#include <set>

#include "check/judge/tuning.hpp"
#include "tensor/compare/distance.hpp"

namespace rankwise::check {

std::vector<int> ranks_that_missed_update(const Comparison& comparison, const Target& update) {
  if (update.total.same_bits || !update.before || std::ranges::none_of(update.pieces, &Piece::unmoved)) {
    return {};
  }
  bool had_equal_inputs = true;
  bool has_sure_gradient = true;
  for (const Target& other : comparison.targets) {
    if (&other < &update && other.call == nullptr && other.model == update.model && other.name == update.name) {
      had_equal_inputs &= other.copies().size() == other.pieces.size();
      has_sure_gradient &= other.phase != report::Phase::kBackward ||
                           relative(std::sqrt(other.total.error2), other) <= tuning::kUnsureGradient;
    }
  }
  const tensor::Tensor after = update.expected.open();
  const tensor::Tensor before = update.before->open();
  std::set<int> ranks;
  for (const auto& copies : update.copies()) {
    for (const Piece* piece : copies) {
      if (!piece->unmoved || piece->distance.error2 == 0) {
        continue;
      }
      const bool copy_moved = std::ranges::any_of(
          copies, [&](const Piece* copy) { return !copy->unmoved && copy->value.dtype() == piece->value.dtype(); });
      Spans same = piece->spans;
      std::ranges::for_each(same, [](tensor::Span& span) { span.actual = span.expected; });
      const bool reference_moved =
          before.shape == after.shape && piece->value.dtype() == after.dtype &&
          tuning::is_real_change(tensor::distance(after, before, same, tensor::row_length_of(after.shape)),
                                 after.dtype);
      if ((copy_moved && had_equal_inputs) || (reference_moved && has_sure_gradient)) {
        ranks.insert(piece->ranks.begin(), piece->ranks.end());
      }
    }
  }
  return {ranks.begin(), ranks.end()};
}

}  // namespace rankwise::check
