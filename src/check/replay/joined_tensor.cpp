#include "check/replay/joined_tensor.hpp"

#include <algorithm>

namespace rankwise::check {

std::vector<size_t> joining_dims(const tensor::Shape& whole, const std::vector<tensor::Tensor>& parts) {
  std::vector<size_t> dims;
  const auto fits = [&](const tensor::Tensor& part) {
    return std::ranges::equal(part.shape, whole, std::less_equal<>());
  };
  for (size_t dim = 0; dim < whole.size() && std::ranges::all_of(parts, fits); ++dim) {
    std::int64_t size = 0;
    std::ranges::for_each(parts, [&](const tensor::Tensor& part) { size += part.shape[dim]; });
    if (size == whole[dim]) {
      dims.push_back(dim);
    }
  }
  // Prefer a dimension in which some part needs no padding, since a batch is usually padded to its longest sample.
  std::ranges::stable_sort(dims, {}, [&](size_t dim) {
    return std::ranges::none_of(parts,
                                [&](const tensor::Tensor& part) { return agree_except(part.shape, whole, dim); });
  });
  return dims;
}

std::vector<JoinedPart> end_to_end(const std::vector<tensor::Tensor>& parts, size_t dim) {
  std::vector<JoinedPart> placed;
  placed.reserve(parts.size());
  std::int64_t start = 0;
  for (const tensor::Tensor& part : parts) {
    placed.push_back({part, index_range(std::exchange(start, start + part.shape[dim]), part.shape[dim])});
  }
  return placed;
}

tensor::Tensor paste(const tensor::TensorView& base, const std::vector<JoinedPart>& parts, size_t dim, bool is_left) {
  const auto bytes = std::make_shared<std::vector<std::byte>>(base.bytes());
  std::copy_n(base.data, base.data == nullptr ? 0 : base.bytes(), bytes->data());
  const size_t width = tensor::size_of(base.dtype);
  for (const auto& [values, indices] : parts) {
    std::vector<IndexMap> maps(base.shape.size());
    for (size_t other = 0; other < maps.size(); ++other) {
      maps[other] =
          other == dim ? indices : Padding{.is_left = is_left}.indices(values.shape[other], base.shape[other]);
    }
    for (const tensor::Span& span : values.numel() == 0 ? Spans{} : spans_of(values.shape, base.shape, maps)) {
      std::copy_n(values.address(span.actual), span.count * width, &(*bytes)[span.expected * width]);
    }
  }
  return {{.dtype = base.dtype, .shape = base.shape, .data = bytes->data()}, bytes};
}

std::optional<Overlay> overlay(const tensor::TensorView& base, const std::vector<tensor::Tensor>& parts, bool is_left) {
  std::optional<Overlay> best;
  const bool has_dtype =
      std::ranges::all_of(parts, [&](const tensor::Tensor& part) { return part.dtype == base.dtype; });
  for (const size_t dim : has_dtype ? joining_dims(base.shape, parts) : std::vector<size_t>{}) {
    Overlay joined{paste(base, end_to_end(parts, dim), dim, is_left)};
    for (std::int64_t i = 0; i < base.numel(); ++i) {
      joined.changed += joined.values.at(i) != base.at(i) ? 1 : 0;
    }
    if (!best || joined.changed < best->changed) {
      best = std::move(joined);
    }
  }
  return best;
}

}  // namespace rankwise::check
