#include "tensor/diagnose/probe.hpp"

#include <algorithm>

#include "tensor/strided.hpp"

namespace rankwise::tensor {
namespace {

constexpr std::int64_t kLargestReadWhole = 16384;
constexpr size_t kMostReads = 600;

}  // namespace

Probe::Probe(const TensorSource& source) : source_(source) {
  const Shape& shape = source.shape();
  if (const std::int64_t count = numel_of(shape); count <= kLargestReadWhole) {
    buffer_.resize(count * size_of(source.dtype()));
    whole_ = source.read({Shape(shape.size()), shape}, buffer_.data());
  }
}

std::optional<Value> Probe::at(std::int64_t index) {
  if (whole_ != nullptr) {
    return load_exact(source_.dtype(), whole_, index);
  }
  if (const auto known = seen_.find(index); known != seen_.end()) {
    return known->second;
  }
  if (seen_.size() == kMostReads) {
    return std::nullopt;
  }
  return seen_[index] = run(index, 1).front();
}

std::vector<Value> Probe::run(std::int64_t index, std::int64_t most) const {
  const Shape& shape = source_.shape();
  const std::int64_t count = shape.empty() ? 1 : std::min(most, shape.back() - (index % shape.back()));
  const std::byte* data = whole_;
  std::vector<std::byte> buffer;
  if (whole_ == nullptr) {
    Box box{unravel(index, shape), Shape(shape.size(), 1)};
    box.extent.back() = count;
    buffer.resize(count * size_of(source_.dtype()));
    data = source_.read(box, buffer.data());
    index = 0;
  }
  std::vector<Value> values(count);
  for (std::int64_t i = 0; i < count; ++i) {
    values[i] = load_exact(source_.dtype(), data, index + i);
  }
  return values;
}

}  // namespace rankwise::tensor
