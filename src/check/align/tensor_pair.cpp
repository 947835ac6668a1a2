#include "check/judge/target.hpp"

#include <algorithm>
#include <cmath>
#include <memory>

#include "check/judge/tuning.hpp"
#include "tensor/compare/distance.hpp"

namespace rankwise::check {
namespace {

template <typename Number>
tensor::Tensor add_up(const Composite& value, tensor::DType dtype) {
  auto sum = std::make_shared<std::vector<Number>>(tensor::numel_of(value.shape));
  for (const Source& term : value.terms) {
    const tensor::Tensor tensor = term.open();
    for (std::int64_t i = 0; i < std::ssize(*sum); ++i) {
      (*sum)[i] += static_cast<Number>(tensor.at(i) * value.weight);
    }
  }
  return {{.dtype = dtype, .shape = value.shape, .data = reinterpret_cast<const std::byte*>(sum->data())}, sum};
}

bool is_worse(const tensor::Distance& first, const tensor::Distance& second) {
  return std::tuple(first.non_finite, first.error2, !first.same_bits) >
         std::tuple(second.non_finite, second.error2, !second.same_bits);
}

}  // namespace

std::optional<Composite> Composite::whole(const Source& source) {
  const auto& placement = source.event->placement;
  if (!placement || placement->summed_over.empty()) {
    return of(source);
  }
  Composite value{.terms = {}, .shape = source.event->shape, .weight = placement->weight};
  for (const int rank : placement->summed_over) {
    const RankLog* log = source.run->rank(rank);
    const TensorEvent* term = log == nullptr ? nullptr : log->find(source.event->key);
    if (term == nullptr || term->hash.empty() || term->shape != value.shape) {
      return std::nullopt;
    }
    value.terms.push_back({.run = source.run, .log = log, .event = term});
  }
  return value;
}

tensor::Tensor Composite::open() const {
  if (terms.size() == 1 && weight == 1) {
    return terms.front().open();
  }
  return dtype() == tensor::DType::kF64 ? add_up<double>(*this, tensor::DType::kF64)
                                        : add_up<float>(*this, tensor::DType::kF32);
}

std::string Composite::identity() const {
  std::string text = std::to_string(weight);
  for (const Source& term : terms) {
    text += term.event->hash;
  }
  return text;
}

void Target::add(Composite value, int rank, Spans spans, bool unmoved) {
  if (spans.empty()) {
    return;
  }
  const std::string identity = value.identity();
  for (Piece& piece : pieces) {
    if (piece.spans == spans && piece.value.identity() == identity && piece.unmoved == unmoved) {
      if (std::ranges::find(piece.ranks, rank) == piece.ranks.end()) {
        piece.ranks.push_back(rank);
      }
      return;
    }
  }
  pieces.push_back(
      {.value = std::move(value), .ranks = {rank}, .spans = std::move(spans), .distance = {}, .unmoved = unmoved});
}

std::vector<std::vector<const Piece*>> Target::copies() const {
  std::vector<std::vector<const Piece*>> groups;
  for (const Piece& piece : pieces) {
    const auto same = std::ranges::find_if(groups, [&](const auto& group) {
      return group.front()->spans == piece.spans && group.front()->value.shape == piece.value.shape;
    });
    (same == groups.end() ? groups.emplace_back() : *same).push_back(&piece);
  }
  return groups;
}

void Target::measure() {
  if (pieces.empty()) {
    return;
  }
  const tensor::Tensor reference = expected.open();
  for (Piece& piece : pieces) {
    piece.distance =
        tensor::distance(piece.value.open(), reference, piece.spans, tensor::row_length_of(reference.shape));
    // A gradient that is None equals one that is zero, in any dtype.
    if (piece.value.terms.empty() || expected.terms.empty()) {
      piece.distance.same_bits = piece.distance.error2 == 0 && piece.distance.non_finite == 0;
    }
  }
  total = {};
  tensor::Distance combined;
  Spans all;
  for (const auto& group : copies()) {
    const Piece* worst = *std::ranges::min_element(group, is_worse, &Piece::distance);
    total += worst->distance;
    const bool may_be_partial = phase == report::Phase::kForward && group.size() > 1;
    combined += may_be_partial ? combine(group, reference).distance : worst->distance;
    all.insert(all.end(), worst->spans.begin(), worst->spans.end());
  }
  const std::int64_t reached = count_covered(std::move(all));
  covered = reached == reference.numel();
  if (combined.error2 * std::pow(tuning::kPartialSumGain, 2) < total.error2) {
    summed = combined;
  }
  // Pieces of different layouts may overlap, and each element must count once.
  const double share = static_cast<double>(reached) / static_cast<double>(total.count);
  total.error2 *= share;
  total.expected2 *= share;
  total.drift *= share;
}

double relative(double size, const Target& target) {
  if (size == 0) {
    return 0;
  }
  return target.total.expected2 > 0 ? size / std::sqrt(target.total.expected2) : HUGE_VAL;
}

const TensorEvent* output_gradient(const RankLog& log, const TensorEvent& output) {
  const TensorEvent* gradient = log.find(output.key + "/gradient");
  return gradient != nullptr && gradient->shape == output.shape ? gradient : nullptr;
}

std::optional<tensor::Distance> output_gradient_distance(const Target& target, const Piece& piece, int rank) {
  const Source& expected = target.expected.terms.front();
  const Source& actual = piece.value.terms.front();
  const TensorEvent* theirs = output_gradient(*expected.log, *expected.event);
  const TensorEvent* mine = output_gradient(*actual.run->rank(rank), *actual.event);
  if (theirs == nullptr || mine == nullptr) {
    return std::nullopt;
  }
  return tensor::distance(actual.run->open(*mine), expected.run->open(*theirs), piece.spans,
                          tensor::row_length_of(theirs->shape));
}

Piece combine(const std::vector<const Piece*>& copies, const tensor::TensorView& expected) {
  Piece sum{.value = {.terms = {}, .shape = copies.front()->value.shape}, .spans = copies.front()->spans};
  for (const Piece* copy : copies) {
    sum.value.terms.insert(sum.value.terms.end(), copy->value.terms.begin(), copy->value.terms.end());
    sum.ranks.insert(sum.ranks.end(), copy->ranks.begin(), copy->ranks.end());
  }
  Piece mean = sum;
  mean.value.weight = 1.0 / static_cast<double>(copies.size());
  for (Piece* piece : {&sum, &mean}) {
    piece->distance =
        tensor::distance(piece->value.open(), expected, piece->spans, tensor::row_length_of(expected.shape));
  }
  return is_worse(sum.distance, mean.distance) ? mean : sum;
}

double unexplained_by_scale2(const tensor::Distance& distance) {
  const double along = distance.expected2 > 0 ? distance.drift * distance.drift / distance.expected2 : 0;
  return std::max(0.0, (distance.error2 * (1 - tuning::kCancellation)) - along);
}

double factor_of(const tensor::Distance& distance) {
  return distance.expected2 > 0 ? 1 + (distance.drift / distance.expected2) : 1;
}

}  // namespace rankwise::check
