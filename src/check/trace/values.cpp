#include "check/trace/values.hpp"

#include <cmath>

namespace rankwise::check {

std::array<std::int64_t, 3> StoredValues::non_finite() const {
  if (sketch || !whole) {
    return sketch ? sketch->non_finite() : std::array<std::int64_t, 3>{};
  }
  std::array<std::int64_t, 3> counts{};
  const bool has_any = tensor::distance(*whole, *whole).expected_non_finite > 0;
  for (std::int64_t i = 0; has_any && i < whole->numel(); ++i) {
    const double value = whole->at(i);
    counts[std::isnan(value) ? 0 : (value > 0 ? 1 : 2)] += std::isfinite(value) ? 0 : 1;
  }
  return counts;
}

double StoredValues::squared_norm() const {
  return distance_between(*this, *this).value_or(tensor::Distance{}).expected2;
}

tensor::TensorView StoredValues::some_elements() const {
  if (whole || !sketch) {
    return whole ? tensor::TensorView(*whole) : tensor::TensorView{.shape = {0}};
  }
  return {tensor::DType::kF64, {std::ssize(sketch->sample)}, reinterpret_cast<const std::byte*>(sketch->sample.data())};
}

std::optional<tensor::Distance> distance_over(const StoredValues& actual, const StoredValues& reference,
                                              std::span<const tensor::Span> spans) {
  if (actual.whole && reference.whole) {
    return tensor::distance(*actual.whole, *reference.whole, spans, tensor::row_length_of(reference.shape));
  }
  std::optional<tensor::Distance> found;
  if (actual.sketch && reference.sketch) {
    found = tensor::distance(tensor::part_of(*actual.sketch, *reference.sketch, spans), *reference.sketch);
  }
  if (!found && actual.whole && reference.sketch) {
    found = tensor::distance(tensor::part_of(*actual.whole, *reference.sketch, spans), *reference.sketch);
  }
  return !found && actual.sketch && reference.whole ? tensor::distance(*actual.sketch, *reference.whole, spans) : found;
}

std::optional<tensor::Distance> distance_between(const StoredValues& actual, const StoredValues& reference) {
  const tensor::Span all{0, 0, tensor::numel_of(reference.shape)};
  return tensor::numel_of(actual.shape) == all.count ? distance_over(actual, reference, {&all, 1}) : std::nullopt;
}

}  // namespace rankwise::check
