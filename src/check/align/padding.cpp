#include "check/align/padding.hpp"

#include <algorithm>

namespace rankwise::check {
namespace {

// Whether the elements that `all` has and `kept` lacks are all equal. Both are sorted, and `kept` lies within `all`.
bool is_rest_constant(const tensor::TensorView& whole, const Spans& all, const Spans& kept) {
  std::optional<double> value;
  auto next = kept.begin();
  for (const tensor::Span& span : all) {
    for (std::int64_t i = span.expected; i < span.expected + span.count; ++i) {
      while (next != kept.end() && next->expected + next->count <= i) {
        ++next;
      }
      if (next == kept.end() || i < next->expected) {
        if (value.value_or(whole.at(i)) != whole.at(i)) {
          return false;
        }
        value = whole.at(i);
      }
    }
  }
  return true;
}

std::optional<SampleLocation> locate_along(const tensor::TensorView& part, const tensor::TensorView& whole, size_t dim,
                                           bool is_left) {
  SampleLocation location{.dim = dim, .padding = {.is_left = is_left}};
  std::vector<IndexMap> maps(part.shape.size());
  for (size_t other = 0; other < maps.size(); ++other) {
    if (other != dim && part.shape[other] != whole.shape[other]) {
      location.padding.sizes.emplace_back(part.shape[other], whole.shape[other]);
      maps[other] = location.padding.indices(part.shape[other], whole.shape[other]);
    }
  }
  tensor::TensorView cropped{whole.dtype, part.shape, whole.data};
  cropped.shape[dim] = whole.shape[dim];
  std::vector<std::byte> bytes(location.padding.sizes.empty() ? 0 : cropped.bytes());
  if (!bytes.empty()) {
    const size_t width = tensor::size_of(whole.dtype);
    for (const tensor::Span& span : spans_of(cropped.shape, whole.shape, maps)) {
      std::copy_n(whole.address(span.expected), span.count * width, &bytes[span.actual * width]);
    }
    cropped.data = bytes.data();
  }
  location.samples = match_exactly(hash_slices(part, dim), hash_slices(cropped, dim));
  match_nearly(part, {cropped}, dim, location.samples);
  if (count_mapped(location.samples) < part.shape[dim]) {
    return std::nullopt;
  }
  if (bytes.empty()) {
    return location;
  }
  tensor::Shape padded = whole.shape;
  padded[dim] = part.shape[dim];
  std::vector<IndexMap> samples_only(maps.size());
  samples_only[dim] = maps[dim] = location.samples;
  return is_rest_constant(whole, spans_of(padded, whole.shape, samples_only), spans_of(part.shape, whole.shape, maps))
             ? std::optional(location)
             : std::nullopt;
}

}  // namespace

std::optional<SampleLocation> locate_samples(const tensor::TensorView& part, const tensor::TensorView& whole) {
  if (part.numel() == 0 || !std::ranges::equal(part.shape, whole.shape, std::less_equal<>())) {
    return std::nullopt;
  }
  for (const bool is_padded : {false, true}) {
    for (size_t dim = 0; dim < part.shape.size(); ++dim) {
      if (agree_except(part.shape, whole.shape, dim) == is_padded) {
        continue;
      }
      auto location = locate_along(part, whole, dim, false);
      location = location || !is_padded ? location : locate_along(part, whole, dim, true);
      if (location) {
        return location;
      }
    }
  }
  return std::nullopt;
}

}  // namespace rankwise::check
