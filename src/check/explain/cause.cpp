#include "check/judge/cause.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "check/judge/location.hpp"
#include "check/judge/slices.hpp"
#include "check/judge/tuning.hpp"
#include "tensor/compare/distance.hpp"

namespace rankwise::check {
namespace {

using Pieces = std::vector<const Piece*>;
using Answer = std::optional<Explanation>;

std::vector<int> ranks_of(const Pieces& pieces) {
  std::set<int> ranks;
  for (const Piece* piece : pieces) {
    ranks.insert(piece->ranks.begin(), piece->ranks.end());
  }
  return {ranks.begin(), ranks.end()};
}

Spans own_elements(const Piece& piece) {
  Spans spans = piece.spans;
  for (tensor::Span& span : spans) {
    span.expected = span.actual;
  }
  sort_and_merge(spans);
  return spans;
}

// Whether one norm is at most `share` of another. Both are given squared.
bool is_under(double part2, double share, double whole2) { return part2 <= share * share * whole2; }

std::string describe_factor(double factor) {
  const bool is_near_one = std::abs(factor - 1) < 0.005;
  return std::abs(factor) < 0.1 || is_near_one ? fmt::format("{:.6g}", factor) : fmt::format("{:.3f}", factor);
}

class Examiner {
 public:
  Examiner(const Target& target, const Limit& limit, int world)
      : target_(target),
        limit_(limit),
        world_(world),
        expected_(target.expected.open()),
        noun_(target.unclipped ? "gradient before clipping" : noun_of(target.phase)) {
    double worst = 0;
    for (const Piece& piece : target.pieces) {
      worst = std::max(worst, ratio(piece.distance));
    }
    for (const Piece& piece : target.pieces) {
      const double over = ratio(piece.distance);
      if (over >= worst || (over > 1 && (over > worst * tuning::kCulpritShare || limit.whole == 0))) {
        wrong_.push_back(&piece);
      }
    }
  }

  Explanation run() {
    for (const auto test :
         {&Examiner::non_finite, &Examiner::absent, &Examiner::replicas, &Examiner::stale, &Examiner::precision,
          &Examiner::scale, &Examiner::misplaced, &Examiner::reordered, &Examiner::decay}) {
      if (Answer answer = (this->*test)()) {
        return *answer;
      }
    }
    if (wrong_.size() < target_.pieces.size()) {
      return *blame(report::Cause::kShard, fmt::format("the part of the {} on {} is wrong, and the rest is right",
                                                       noun_, report::describe_ranks(ranks_of(wrong_))));
    }
    return *blame(report::Cause::kValues, fmt::format("{} differs from the reference's in no simple pattern", noun_));
  }

 private:
  [[nodiscard]] double ratio(const tensor::Distance& distance) const {
    return limit_.ratio(distance, static_cast<double>(distance.count) / static_cast<double>(expected_.numel()));
  }
  [[nodiscard]] tensor::Distance gap(const Piece& piece, const tensor::TensorView& other, const Spans& spans) const {
    return tensor::distance(piece.value.open(), other, spans, tensor::row_length_of(other.shape));
  }
  // An explanation must leave far less of the error than there was, and not much more than rounding.
  [[nodiscard]] bool explains(double left2, const tensor::Distance& before, double slack = 1) const {
    const double allowed = std::max(slack * limit_.whole, tuning::kLeftAtLeast * std::sqrt(before.expected2));
    return left2 <= allowed * allowed && is_under(left2, tuning::kLeftByExplanation, before.error2);
  }
  [[nodiscard]] bool is_explained_by(const Piece& piece, const tensor::TensorView& other, const Spans& spans) const {
    const tensor::Distance left = gap(piece, other, spans);
    return left.non_finite == 0 && explains(left.error2, piece.distance);
  }
  template <typename Test>
  [[nodiscard]] bool all_wrong(const Test& test) const {
    return std::ranges::all_of(wrong_, [&](const Piece* piece) { return test(*piece); });
  }
  [[nodiscard]] Answer blame(report::Cause cause, std::string summary) const {
    return Explanation{.cause = cause, .summary = std::move(summary), .ranks = ranks_of(wrong_)};
  }

  Answer non_finite() {
    if (target_.total.non_finite == 0) {
      return std::nullopt;
    }
    const char* whose =
        target_.total.expected_non_finite > 0 ? "in one run and not the other" : "and the reference's are not";
    return blame(report::Cause::kNonFinite,
                 fmt::format("{} elements of the {} are NaN or infinite {}", target_.total.non_finite, noun_, whose));
  }

  Answer absent() {
    if (target_.expected.terms.empty()) {
      return blame(report::Cause::kValues, "it has a gradient, and in the reference it has none");
    }
    return all_wrong([](const Piece& piece) { return piece.value.terms.empty(); })
               ? blame(report::Cause::kValues, "it has no gradient, and in the reference it has one")
               : std::nullopt;
  }

  Answer replicas() {
    if (!copies_disagree(target_, limit_)) {
      return std::nullopt;
    }
    tensor::Distance combined;
    bool is_mean = false;
    for (const Pieces& copies : target_.copies()) {
      const Piece sum = combine(copies, expected_);
      combined += sum.distance;
      is_mean |= sum.value.weight != 1;
    }
    const bool all = wrong_.size() == target_.pieces.size();
    if (all && explains(combined.error2, target_.total)) {
      return blame(report::Cause::kUnreduced,
                   fmt::format("each rank has only its own {}: their {} is the reference's, so a "
                               "reduction is missing",
                               noun_, is_mean ? "mean" : "sum"));
    }
    return blame(report::Cause::kReplicas,
                 fmt::format("replicas disagree, and {}",
                             all ? "none equals the reference"
                                 : "the copy on " + report::describe_ranks(ranks_of(wrong_)) + " is wrong"));
  }

  Answer stale() {
    if (!target_.before || target_.before->shape != expected_.shape) {
      return std::nullopt;
    }
    const tensor::Tensor before = target_.before->open();
    if (all_wrong([&](const Piece& piece) { return is_explained_by(piece, before, piece.spans); })) {
      return blame(report::Cause::kStale, target_.phase == report::Phase::kUpdate
                                              ? "equals the previous step's value: the optimizer did not move it"
                                              : "gradient equals the previous step's value");
    }
    const bool has_leftover = all_wrong([&](const Piece& piece) { return multiple_in_error(piece, before) > 0; });
    return has_leftover && target_.phase == report::Phase::kBackward && !scale()
               ? blame(report::Cause::kStale,
                       fmt::format("gradient has {} times the previous step's added: it was not cleared",
                                   describe_factor(multiple_in_error(*wrong_.front(), before))))
               : std::nullopt;
  }

  // The c for which the error is c times `other`, or 0 if there is none.
  [[nodiscard]] double multiple_in_error(const Piece& piece, const tensor::Tensor& other) const {
    const tensor::Tensor actual = piece.value.open();
    double product = 0;
    double other2 = 0;
    for (const tensor::Span& span : piece.spans) {
      for (std::int64_t i = 0; i < span.count; ++i) {
        const double value = other.at(span.expected + i);
        product += (actual.at(span.actual + i) - expected_.at(span.expected + i)) * value;
        other2 += value * value;
      }
    }
    const tensor::Distance along{.error2 = piece.distance.error2, .expected2 = other2, .drift = product};
    return other2 > 0 && piece.distance.count > 2 && explains(unexplained_by_scale2(along), piece.distance)
               ? product / other2
               : 0;
  }

  Answer decay() {
    if (target_.phase != report::Phase::kUpdate || !target_.before) {
      return std::nullopt;
    }
    const double multiple = multiple_in_error(*wrong_.front(), target_.before->open());
    return multiple == 0
               ? std::nullopt
               : blame(wrong_.size() < target_.pieces.size() ? report::Cause::kShard : report::Cause::kValues,
                       fmt::format("the error is {:.3g} times the weights, as from another weight decay", multiple));
  }

  // A mean of rounded values is rounded values over the number of ranks.
  static bool fits_in(tensor::DType dtype, const tensor::TensorView& tensor, double factor) {
    std::int64_t telling = 0;
    for (std::int64_t i = 0; i < tensor.numel(); ++i) {
      const double value = factor == 1 ? tensor.at(i) : static_cast<float>(tensor.at(i) * factor);
      if (!tensor::representable(dtype, value)) {
        return false;
      }
      telling += value != 0 ? 1 : 0;
    }
    return telling >= std::min(tuning::kFewestForPrecision, tensor.numel());
  }

  Answer precision() {
    for (const tensor::DType dtype : {tensor::DType::kBF16, tensor::DType::kF16, tensor::DType::kF32}) {
      const auto is_rounded = [&](const Piece& piece) {
        const tensor::Tensor tensor = piece.value.open();
        return piece.distance.error2 <=
                   std::pow(tuning::kPrecisionError * tensor::unit_roundoff(dtype), 2) * piece.distance.expected2 &&
               (fits_in(dtype, tensor, 1) || fits_in(dtype, tensor, world_));
      };
      if (!fits_in(dtype, expected_, 1) && all_wrong(is_rounded)) {
        return blame(report::Cause::kPrecision,
                     fmt::format("{} was rounded to {}, and the reference's has the precision of {}", noun_,
                                 tensor::name_of(dtype), tensor::name_of(expected_.dtype)));
      }
    }
    return std::nullopt;
  }

  // For an update it is the change that is scaled: three distances give the product of its error with it.
  [[nodiscard]] tensor::Distance of_change(const Piece& piece) const {
    tensor::Distance distance = piece.distance;
    if (target_.phase == report::Phase::kUpdate && target_.before) {
      const tensor::Tensor before = target_.before->open();
      Spans same = piece.spans;
      std::ranges::for_each(same, [](tensor::Span& span) { span.actual = span.expected; });
      distance.expected2 = tensor::distance(expected_, before, same, tensor::row_length_of(before.shape)).error2;
      distance.drift = (gap(piece, before, piece.spans).error2 - distance.error2 - distance.expected2) / 2;
    }
    return distance;
  }

  Answer scale() {
    std::vector<double> factors;
    for (const Piece* piece : wrong_) {
      const tensor::Distance distance = of_change(*piece);
      factors.push_back(factor_of(distance));
      const double slack = std::max(1.0, std::abs(factors.back()));
      const double left2 = unexplained_by_scale2(distance);
      if (distance.count < 2 || std::abs(factors.back()) < tuning::kLeftAtLeast ||
          !(explains(left2, distance, slack) || is_under(left2, tuning::kNearlyAll, distance.error2))) {
        return std::nullopt;
      }
    }
    const char* noun = target_.phase == report::Phase::kUpdate ? "change" : noun_;
    const auto [low, high] = std::ranges::minmax(factors);
    if (high - low > tuning::kSameFactor * std::max(std::abs(high - 1), std::abs(low - 1)) + (limit_.along / norm())) {
      return blame(report::Cause::kScale,
                   fmt::format("{} is from {} to {} times the reference's: each rank has a factor of its own", noun,
                               describe_factor(low), describe_factor(high)));
    }
    // A shard with small values stays under the limit, and has the factor all the same.
    for (const Piece& piece : target_.pieces) {
      if (std::abs(factor_of(of_change(piece)) - low) < tuning::kSharedFactor * std::abs(low - 1)) {
        wrong_.push_back(&piece);
      }
    }
    std::string why;
    if (world_ > 1 && std::abs((low / world_) - 1) < tuning::kSameFactor) {
      why = fmt::format(": summed over {} ranks, not averaged", world_);
    } else if (world_ > 1 && std::abs((low * world_) - 1) < tuning::kSameFactor) {
      why = fmt::format(": divided by the {} ranks once too often", world_);
    }
    return blame(report::Cause::kScale,
                 fmt::format("{} is {} times the reference's{}", noun, describe_factor(low), why));
  }

  [[nodiscard]] double norm() const { return std::sqrt(std::max(target_.total.expected2, 1e-300)); }

  Answer misplaced() {
    std::string evidence;
    bool is_exchange = true;
    for (const Piece* piece : wrong_) {
      const auto owner = std::ranges::find_if(target_.pieces, [&](const Piece& other) {
        return other.spans != piece->spans && other.value.shape == piece->value.shape &&
               is_explained_by(*piece, expected_, other.spans);
      });
      if (owner == target_.pieces.end()) {
        return std::nullopt;
      }
      is_exchange &= std::ranges::count(wrong_, &*owner) > 0;
      if (evidence.empty()) {
        evidence = fmt::format("rank {} holds rank {}'s {}", piece->ranks[0], owner->ranks[0],
                               describe_cut(owner->spans, expected_.shape));
      }
    }
    return is_exchange ? blame(report::Cause::kPermutation, "shards are exchanged: " + evidence)
                       : blame(report::Cause::kShard, evidence);
  }

  Answer reordered() {
    const Piece& piece = *wrong_.front();
    const tensor::Tensor actual = piece.value.open();
    if (actual.shape.size() != expected_.shape.size()) {
      return std::nullopt;
    }
    for (size_t dim = 0; dim < actual.shape.size(); ++dim) {
      if (!agree_beside(actual.shape, expected_.shape, dim)) {
        continue;
      }
      std::vector<IndexMap> maps(actual.shape.size());
      IndexMap& map = maps[dim] = match_exactly(hash_slices(actual, dim), hash_slices(expected_, dim));
      match_nearly(actual, {expected_}, dim, map);
      const std::set<std::int64_t> distinct(map.begin(), map.end());
      if (!distinct.contains(kNowhere) && distinct.size() == map.size() &&
          is_explained_by(piece, expected_, spans_of(actual.shape, expected_.shape, maps))) {
        return blame(report::Cause::kPermutation, fmt::format("{} has the reference's {} in another order", noun_,
                                                              slices_noun(dim, actual.shape.size())));
      }
    }
    return std::nullopt;
  }

  const Target& target_;
  const Limit& limit_;
  int world_;
  tensor::Tensor expected_;
  const char* noun_;
  Pieces wrong_;
};

}  // namespace

const char* noun_of(report::Phase phase) {
  switch (phase) {
    case report::Phase::kInit:
      return "initial value";
    case report::Phase::kInput:
      return "input";
    case report::Phase::kForward:
      return "output";
    case report::Phase::kBackward:
      return "gradient";
    case report::Phase::kUpdate:
      break;
  }
  return "updated value";
}

bool copies_disagree(const Target& target, const Limit& limit) {
  for (const Pieces& copies : target.copies()) {
    for (size_t i = 1; i < copies.size(); ++i) {
      const tensor::Tensor first = copies[0]->value.open();
      const tensor::Distance gap =
          tensor::distance(copies[i]->value.open(), first, own_elements(*copies[0]), first.numel());
      if (gap.non_finite > 0 || std::sqrt(gap.error2) > std::min(limit.row, limit.whole / 2)) {
        return true;
      }
    }
  }
  return false;
}

Explanation explain(const Target& target, const Limit& limit, int world) {
  return Examiner(target, limit, world).run();
}

}  // namespace rankwise::check
