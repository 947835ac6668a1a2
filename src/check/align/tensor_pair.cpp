#include "check/align/tensor_pair.hpp"

#include <algorithm>
#include <array>
#include <memory>

#include "check/align/shared_lines.hpp"
#include "check/align/tuning.hpp"

namespace rankwise::check {
namespace {

template <typename Number>
tensor::Tensor add_up(const TensorSum& value, tensor::DType dtype) {
  auto sum = std::make_shared<std::vector<Number>>(tensor::numel_of(value.shape));
  for (const RecordedTensor& term : value.terms) {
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

double ratio_to(double value, double limit) {
  if (value == 0) {
    return 0;
  }
  return limit > 0 ? value / limit : HUGE_VAL;
}

double upper_median(std::vector<double> values) {
  std::ranges::sort(values);
  return values.empty() ? 0 : values[values.size() / 2];
}

std::optional<RecordedTensor> RecordedTensor::find_in(const Run& other, int rank) const {
  const RankLog* other_log = other.rank(rank);
  const TensorEvent* found = other_log == nullptr ? nullptr : other_log->find(event->key);
  const bool is_comparable = found != nullptr && !found->hash.empty() && found->shape == event->shape;
  return is_comparable ? std::optional(RecordedTensor{&other, other_log, found}) : std::nullopt;
}

std::optional<TensorSum> TensorSum::reduced(const RecordedTensor& source) {
  const auto& placement = source.event->placement;
  if (!placement || placement->summed_over.empty()) {
    return of(source);
  }
  TensorSum value{.terms = {}, .shape = source.event->shape, .weight = placement->weight};
  for (const int rank : placement->summed_over) {
    const std::optional<RecordedTensor> term = source.find_in(*source.run, rank);
    if (!term) {
      return std::nullopt;
    }
    value.terms.push_back(*term);
  }
  return value;
}

tensor::Tensor TensorSum::open() const {
  if (terms.size() == 1 && weight == 1) {
    return terms.front().open();
  }
  return dtype() == tensor::DType::kF64 ? add_up<double>(*this, tensor::DType::kF64)
                                        : add_up<float>(*this, tensor::DType::kF32);
}

StoredValues TensorSum::values() const {
  if (terms.size() == 1 && weight == 1) {
    return terms.front().values();
  }
  if (has_whole()) {
    return {.shape = shape, .whole = open()};
  }
  const tensor::Sketch first = std::ranges::find(terms, false, &RecordedTensor::has_whole)->values().sketch.value();
  tensor::Sketch sum = first;
  for (const tensor::Axis axis : tensor::kAxes) {
    std::ranges::fill(sum.lines[axis], tensor::LineSums{});
  }
  for (const RecordedTensor& term : terms) {
    const StoredValues values = term.values();
    if (values.sketch && values.sketch->frame == first.frame) {
      sum.add(*values.sketch, weight);
    } else if (values.whole && tensor::is_floating(values.whole->dtype)) {
      sum.add(tensor::sketch_of(*values.whole, first.frame), weight);
    } else {
      return {.shape = shape};
    }
  }
  return {.shape = shape, .sketch = std::move(sum)};
}

bool TensorSum::want_whole() const { return std::ranges::count(terms, false, &RecordedTensor::want_whole) == 0; }

std::string TensorSum::identity() const {
  std::string text = std::to_string(weight);
  for (const RecordedTensor& term : terms) {
    text += term.event->hash;
  }
  return text;
}

void TensorPair::add(TensorSum value, int rank, Spans spans, bool unchanged) {
  if (spans.empty()) {
    return;
  }
  const std::string identity = value.identity();
  for (Shard& shard : shards) {
    if (shard.spans == spans && shard.value.identity() == identity && shard.unchanged == unchanged) {
      if (std::ranges::find(shard.ranks, rank) == shard.ranks.end()) {
        shard.ranks.push_back(rank);
      }
      return;
    }
  }
  shards.push_back(
      {.value = std::move(value), .ranks = {rank}, .spans = std::move(spans), .distance = {}, .unchanged = unchanged});
}

std::vector<Shards> TensorPair::copies() const {
  std::vector<Shards> groups;
  for (const Shard& shard : shards) {
    const auto same = std::ranges::find_if(groups, [&](const auto& group) {
      return group.front()->spans == shard.spans && group.front()->value.shape == shard.value.shape;
    });
    (same == groups.end() ? groups.emplace_back() : *same).push_back(&shard);
  }
  return groups;
}

std::vector<RecordedTensor> TensorPair::terms() const {
  std::vector<RecordedTensor> all = reference.terms;
  std::ranges::for_each(shards,
                        [&](const Shard& shard) { std::ranges::copy(shard.value.terms, std::back_inserter(all)); });
  return all;
}

bool TensorPair::want_whole() const { return TensorSum{.terms = terms()}.want_whole(); }

bool TensorPair::measure() {
  if (shards.empty()) {
    return true;
  }
  const StoredValues whole = reference.values();
  const std::optional<std::vector<tensor::Distance>> distances = distances_of_shards(*this, whole);
  if (!distances) {
    return false;
  }
  for (Shard& shard : shards) {
    shard.distance = (*distances)[&shard - shards.data()];
    // A gradient that is None equals one that is zero, in any dtype.
    if (shard.value.terms.empty() || reference.terms.empty()) {
      shard.distance.same_bits = shard.distance.error2 == 0 && shard.distance.non_finite == 0;
    }
  }
  total = {};
  tensor::Distance combined;
  Spans all;
  for (const auto& group : copies()) {
    const Shard* worst = *std::ranges::min_element(group, is_worse, &Shard::distance);
    total += worst->distance;
    const bool may_be_partial = phase == Phase::kForward && group.size() > 1;
    combined += may_be_partial ? reduce_copies(group, whole).distance : worst->distance;
    all.insert(all.end(), worst->spans.begin(), worst->spans.end());
  }
  const std::int64_t reached = count_covered(std::move(all));
  covered = reached == tensor::numel_of(reference.shape);
  if (combined.error2 * std::pow(tuning::kPartialSumGain, 2) < total.error2) {
    summed = combined;
  }
  // Shards of different layouts may overlap, and each element must count once.
  const double fraction = static_cast<double>(reached) / static_cast<double>(total.count);
  total.error2 *= fraction;
  total.expected2 *= fraction;
  total.drift *= fraction;
  return true;
}

double TensorPair::relative_error(const tensor::Distance& error) const {
  return error.non_finite > 0 ? HUGE_VAL : relative(std::sqrt(error.error2));
}

std::optional<tensor::Distance> TensorPair::reference_change(const Shard& shard) const {
  Spans in_place = shard.spans;
  std::ranges::for_each(in_place, [](tensor::Span& span) { span.actual = span.expected; });
  return distance_over(reference.values(), previous->values(), in_place);
}

tensor::Tensor TensorPair::assemble(const Shards& parts) const {
  const tensor::Tensor whole =
      reference.has_whole() ? reference.open() : tensor::Tensor{{reference.dtype(), reference.shape}};
  const auto bytes = std::make_shared<std::vector<std::byte>>(whole.bytes());
  std::copy_n(whole.data, whole.data == nullptr ? 0 : whole.bytes(), bytes->data());
  const size_t width = tensor::size_of(whole.dtype);
  for (auto part = parts.rbegin(); part != parts.rend(); ++part) {
    const tensor::Tensor values = (*part)->value.open();
    for (auto span = (*part)->spans.begin(); values.dtype == whole.dtype && span != (*part)->spans.end(); ++span) {
      std::copy_n(values.address(span->actual), span->count * width, &(*bytes)[span->expected * width]);
    }
  }
  return {{.dtype = whole.dtype, .shape = whole.shape, .data = bytes->data()}, bytes};
}

bool TensorPair::can_assemble() const {
  return std::ranges::all_of(shards, [&](const Shard& shard) {
    return shard.value.has_whole() && (reference.has_whole() || (covered && shard.value.dtype() == reference.dtype()));
  });
}

const char* noun_of(Phase phase) {
  // In Phase's order.
  constexpr std::array kNouns{"initial value", "input",         "output", "loss",
                              "gradient",      "updated value", "value",  "saved value"};
  return kNouns.at(static_cast<size_t>(phase));
}

const TensorEvent* output_gradient(const RankLog& log, const TensorEvent& output) {
  const TensorEvent* gradient = log.find(output.key + "/gradient");
  return gradient != nullptr && gradient->shape == output.shape ? gradient : nullptr;
}

std::optional<tensor::Distance> output_gradient_distance(const TensorPair& pair, const Shard& shard, int rank) {
  const RecordedTensor& reference = pair.reference.terms.front();
  const RecordedTensor& actual = shard.value.terms.front();
  const TensorEvent* of_reference = output_gradient(*reference.log, *reference.event);
  const TensorEvent* of_actual = output_gradient(*actual.run->rank(rank), *actual.event);
  if (of_reference == nullptr || of_actual == nullptr) {
    return std::nullopt;
  }
  const auto distance =
      distance_over(actual.run->values(*of_actual), reference.run->values(*of_reference), shard.spans);
  if (!distance) {
    actual.run->want_whole(*of_actual);
    reference.run->want_whole(*of_reference);
  }
  return distance;
}

Shard reduce_copies(const Shards& copies, const StoredValues& reference) {
  Shard sum{.value = {.terms = {}, .shape = copies.front()->value.shape}, .spans = copies.front()->spans};
  for (const Shard* copy : copies) {
    sum.value.terms.insert(sum.value.terms.end(), copy->value.terms.begin(), copy->value.terms.end());
    sum.ranks.insert(sum.ranks.end(), copy->ranks.begin(), copy->ranks.end());
  }
  Shard mean = sum;
  mean.value.weight = 1.0 / static_cast<double>(copies.size());
  for (Shard* shard : {&sum, &mean}) {
    shard->distance =
        distance_over(shard->value.values(), reference, shard->spans).value_or(tensor::Distance{.error2 = HUGE_VAL});
  }
  return is_worse(sum.distance, mean.distance) ? mean : sum;
}

std::optional<tensor::Distance> distance_between_copies(const Shard& copy, const Shard& other) {
  Spans in_place = other.spans;
  std::ranges::for_each(in_place, [](tensor::Span& span) { span.expected = span.actual; });
  sort_and_merge(in_place);
  return distance_over(copy.value.values(), other.value.values(), in_place);
}

std::optional<tensor::Distance> distance_between(const RecordedTensor& actual, const RecordedTensor& reference) {
  if (actual.event->hash == reference.event->hash) {
    return tensor::Distance{};
  }
  const std::optional<tensor::Distance> distance = distance_between(actual.values(), reference.values());
  if (!distance && actual.event->shape == reference.event->shape) {
    actual.run->incomparable.insert(actual.event->name);
  }
  return distance;
}

}  // namespace rankwise::check
