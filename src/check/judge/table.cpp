#include "check/judge/table.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace rankwise::check {
namespace {

// Why an input or an output that differs has not been called wrong.
const char* why_not_wrong(const TensorPair& pair) {
  if (pair.per_batch) {
    return "it is computed from each rank's own samples, and neither the ranks' sum nor their mean is the reference's";
  }
  if (pair.alignment == Alignment::kGuessed || pair.is_ambiguous) {
    return "it differs, but its alignment with the reference's is only a guess";
  }
  return "it differs, but what is computed from it is right";
}

bool is_after(const TensorPair& pair, const TensorPair* first) {
  return first == nullptr || (first->phase >= Phase::kState ? pair.iteration > first->iteration : &pair > first);
}

void add_row(const JudgedPair& judged, std::string name, bool is_wrong, report::Report& report) {
  const TensorPair& pair = *judged.pair;
  ++report.compared;
  report.consequences += is_wrong && is_mismatch(report) ? 1 : 0;
  const tensor::Distance& distance = judged.is_partial && !is_wrong ? pair.summed.value_or(pair.total) : pair.total;
  report.tensors.push_back({.step = pair.step,
                            .phase = pair.phase,
                            .name = std::move(name),
                            .shape = pair.reference.shape,
                            .error = pair.relative_error(distance),
                            .noise = pair.relative(judged.limit.noise),
                            .limit = pair.relative(judged.limit.whole),
                            .wrong = is_wrong});
}

void add_uncompared(report::Unchecked item, report::Report& report) {
  ++report.not_compared;
  report.unchecked.push_back(std::move(item));
}

// An activation that differs harmlessly is not the same quantity in both runs, so it counts as not compared.
void add_training(const JudgedPair& judged, const TensorPair* first, report::Report& report) {
  const TensorPair& pair = *judged.pair;
  const bool follows =
      is_mismatch(report) && is_after(pair, first) && pair.alignment != Alignment::kGuessed && !pair.per_batch;
  const bool is_wrong = &pair == first || (judged.is_wrong() && !judged.is_partial);
  if (is_wrong && pair.call != nullptr && &pair != first && !follows) {
    add_uncompared({fmt::format("the {} of {}", noun_of(pair.phase), pair.display_name()), why_not_wrong(pair)},
                   report);
  } else {
    add_row(judged, pair.display_name() + (pair.unclipped ? " before clipping" : ""), is_wrong, report);
  }
}

}  // namespace

void tabulate(const Comparison& comparison, const JudgedComparison& judged, Judgement& judgement) {
  report::Report& report = judgement.report;
  std::ranges::for_each(comparison.unchecked, [&](const report::Unchecked& item) { add_uncompared(item, report); });
  std::ranges::for_each(judged.pairs, [&](const JudgedPair& each) { add_training(each, judgement.first(), report); });
  for (const JudgedPair& each : judged.state) {
    const TensorEvent& event = *each.pair->reference.terms.front().event;
    const std::string owner = owner_of_state(event);
    std::string name = state_name(event) + (owner.empty() ? "" : " of " + owner);
    if (const auto excused = judged.excused_state.find(&each); excused != judged.excused_state.end()) {
      add_uncompared({std::move(name), excused->second}, report);
    } else {
      add_row(each, std::move(name), each.is_wrong(), report);
    }
  }
  if (!comparison.own_statistics.empty()) {
    report.unchecked.push_back({"running statistics", "they are each rank's own"});
  }
  std::ranges::stable_sort(report.tensors, {}, [](const report::TensorRow& row) {
    return std::pair(row.step, std::max(row.phase, Phase::kUpdate));
  });
}

}  // namespace rankwise::check
