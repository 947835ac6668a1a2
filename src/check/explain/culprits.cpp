#include "check/judge/culprits.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "check/judge/flat_search.hpp"
#include "check/judge/noise.hpp"
#include "check/judge/tuning.hpp"
#include "tensor/compare/distance.hpp"

namespace rankwise::check {
namespace {

// A rank's loss is the reference's, or a mean over its own share of the samples.
bool is_natural(const tensor::Distance& gap, double share, double tolerance) {
  const double factor = factor_of(gap);
  return gap.non_finite == 0 && unexplained_by_scale2(gap) <= std::pow(tolerance * factor, 2) * gap.expected2 &&
         (std::abs(factor - 1) < tolerance || std::abs((factor * share) - 1) < tolerance);
}

Spans clipped(const Spans& spans, const Spans& windows) {
  Spans inside;
  for (const tensor::Span& span : spans) {
    for (const tensor::Span& window : windows) {
      const std::int64_t begin = std::max(span.expected, window.actual);
      const std::int64_t end = std::min(span.expected + span.count, window.actual + window.count);
      if (begin < end) {
        inside.push_back({.actual = span.actual + begin - span.expected, .expected = begin, .count = end - begin});
      }
    }
  }
  sort_and_merge(inside);
  return inside;
}

}  // namespace

std::vector<int> ranks_with_wrong_loss(const Comparison& comparison, int round) {
  const double tolerance = tuning::loss_tolerance(precision_of(*comparison.reference));
  std::set<int> seen;
  std::set<int> wrong;
  for (const Target& target : comparison.targets) {
    const bool is_aligned =
        target.alignment != Alignment::kGuessed && (!target.per_batch || target.expected.shape.empty());
    if (target.round != round || target.phase != report::Phase::kForward || !target.decisive || !is_aligned) {
      continue;
    }
    for (const Piece& piece : target.pieces) {
      for (const int rank : piece.ranks) {
        if (const std::optional<tensor::Distance> gap = output_gradient_distance(target, piece, rank)) {
          const double share =
              static_cast<double>(gap->count) / static_cast<double>(tensor::numel_of(target.expected.shape));
          seen.insert(rank);
          if (!is_natural(*gap, share, tolerance)) {
            wrong.insert(rank);
          }
        }
      }
    }
  }
  return wrong.size() < seen.size() ? std::vector<int>(wrong.begin(), wrong.end()) : std::vector<int>{};
}

const TensorEvent* parameter_in_buffer(const Comparison& comparison, const Target& target) {
  std::vector<const TensorEvent*> events;
  std::vector<Spans> windows;
  // Norms and biases start constant, so they can be told apart only after a step.
  for (int round = -1; round <= 0 && std::ranges::all_of(windows, &Spans::empty); ++round) {
    std::vector<tensor::Tensor> tensors;
    std::optional<tensor::Tensor> buffer;
    events.clear();
    for (const Source& source : comparison.layout.expected) {
      const TensorEvent* stepped = parameter_event(source, Role::kUpdated, round);
      const TensorEvent& values = stepped == nullptr ? *source.event : *stepped;
      if (source.event->model >= 0) {
        events.push_back(source.event);
        tensors.push_back(source.run->open(values));
      } else if (source.log == target.log && source.event->name == target.name) {
        buffer = source.run->open(values);
      }
    }
    if (!buffer) {
      return nullptr;
    }
    windows = find_runs(*buffer, {tensors.begin(), tensors.end()});
  }
  const tensor::Tensor expected = target.expected.open();
  const TensorEvent* worst = nullptr;
  double largest = 0;
  for (const Piece& piece : target.pieces) {
    const tensor::Tensor actual = piece.value.open();
    for (size_t i = 0; i < windows.size(); ++i) {
      const tensor::Distance gap =
          tensor::distance(actual, expected, clipped(piece.spans, windows[i]), expected.numel());
      if (const double error = gap.non_finite > 0 ? HUGE_VAL : gap.error2; error > largest) {
        largest = error;
        worst = events[i];
      }
    }
  }
  return worst;
}

}  // namespace rankwise::check
