#include "check/judge/judged_pair.hpp"

#include <algorithm>
#include <cmath>

namespace rankwise::check {

bool JudgedPair::copies_disagree() const {
  for (const Shards& copies : pair->copies()) {
    for (size_t i = 1; i < copies.size(); ++i) {
      Spans in_place = copies[0]->spans;
      std::ranges::for_each(in_place, [](tensor::Span& span) { span.expected = span.actual; });
      sort_and_merge(in_place);
      const tensor::Tensor first = copies[0]->value.open();
      const tensor::Distance error = tensor::distance(copies[i]->value.open(), first, in_place, first.numel());
      if (error.non_finite > 0 || std::sqrt(error.error2) > std::min(limit.row, limit.whole / 2)) {
        return true;
      }
    }
  }
  return false;
}

JudgedPairs wrong_in(const JudgedPairs& iteration, Phase phase) {
  JudgedPairs wrong = iteration;
  std::erase_if(wrong, [&](const JudgedPair* judged) { return judged->pair->phase != phase || !judged->is_wrong(); });
  return wrong;
}

bool gradients_are_right(const JudgedPairs& iteration) {
  return std::ranges::any_of(iteration, [](const JudgedPair* j) { return j->pair->phase == Phase::kBackward; }) &&
         wrong_in(iteration, Phase::kBackward).empty();
}

}  // namespace rankwise::check
