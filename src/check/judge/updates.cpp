#include "check/judge/sign_flips.hpp"

#include <algorithm>
#include <cmath>

#include "check/judge/tuning.hpp"
#include "tensor/compare/distance.hpp"

namespace rankwise::check {
namespace {

// Calls visit(index in the reference, actual value, expected value).
template <typename Visit>
void for_each_element(const Target& target, const Piece& piece, const Visit& visit) {
  const tensor::Tensor actual = piece.value.open();
  const tensor::Tensor expected = target.expected.open();
  for (const tensor::Span& span : piece.spans) {
    for (std::int64_t i = 0; i < span.count; ++i) {
      visit(span.expected + i, actual.at(span.actual + i), expected.at(span.expected + i));
    }
  }
}

double largest_step(const Target& update) {
  const tensor::Tensor after = update.expected.open();
  const tensor::Tensor before = update.before.value_or(update.expected).open();
  double largest = 0;
  for (std::int64_t i = 0; i < std::min(after.numel(), before.numel()); ++i) {
    largest = std::max(largest, std::abs(after.at(i) - before.at(i)));
  }
  return largest;
}

}  // namespace

double error_beside_sign_flips(const Comparison& comparison, const Target& update) {
  const std::int64_t size = tensor::numel_of(update.expected.shape);
  std::vector<bool> unsure(size);
  double reach = 0;
  for (const Target& other : comparison.targets) {
    if (other.round > update.round || other.log != update.log || other.model != update.model ||
        other.name != update.name || other.unclipped || tensor::numel_of(other.expected.shape) != size) {
      continue;
    }
    reach += other.phase == report::Phase::kUpdate ? tuning::kStepsApart * largest_step(other) : 0;
    for (auto piece = other.pieces.begin(); other.phase == report::Phase::kBackward && piece != other.pieces.end();
         ++piece) {
      for_each_element(other, *piece, [&](std::int64_t index, double actual, double expected) {
        unsure[index] = unsure[index] || std::abs(actual - expected) > tuning::kUnsureGradient * std::abs(expected);
      });
    }
  }
  double error2 = 0;
  for (const auto& copies : update.copies()) {
    double worst2 = 0;
    for (const Piece* piece : copies) {
      double own2 = 0;
      for_each_element(update, *piece, [&](std::int64_t index, double actual, double expected) {
        const double error = std::abs(actual - expected);
        own2 += unsure[index] && error <= reach ? 0 : error * error;
      });
      worst2 = std::max(worst2, own2);
    }
    error2 += worst2;
  }
  return std::sqrt(error2);
}

}  // namespace rankwise::check
