#pragma once

#include <gmock/gmock.h>

#include "runtime/backend/shm/group.hpp"

namespace rankwise::runtime {

inline constexpr Timeout kLong = std::chrono::minutes(2);
inline constexpr Timeout kShort{100};

inline void on_threads(int count, const std::function<void(int index)>& body) {
  std::vector<std::jthread> threads(count);
  std::ranges::generate(threads, [&, index = 0]() mutable { return std::jthread(std::cref(body), index++); });
}

/// Runs `body` on a thread for each rank. They share one mapping, since ThreadSanitizer identifies memory by address.
inline void on_ranks(int size, const std::function<void(ShmGroup&, int rank)>& body) {
  const auto segment = std::make_shared<Segment>(Segment::create(size), size);
  on_threads(size, [&](int rank) {
    ShmGroup group(segment, Members::all(rank, size), kLong);
    body(group, rank);
  });
}

using Words = std::vector<std::uint32_t>;

/// Different for every seed and position.
inline Words pattern(size_t count, size_t seed) {
  Words words(count);
  for (size_t i = 0; i < count; ++i) {
    words[i] = static_cast<std::uint32_t>((i + 1) * ((2 * seed) + 1) * 2654435761U);
  }
  return words;
}

inline Bytes bytes_of(Words& words) { return std::as_writable_bytes(std::span(words)); }

inline CallSpec call_of(Operation operation, size_t count, int root = -1) {
  const bool reduces =
      operation == Operation::kAllReduce || operation == Operation::kReduce || operation == Operation::kReduceScatter;
  const Reduction reduction = reduces ? Reduction::kSum : Reduction::kNone;
  return {operation, reduction, tensor::DType::kU32, tensor::DType::kU32, root, static_cast<std::int64_t>(count)};
}

template <typename Exception>
auto fails_with(const std::string& text) {
  return testing::ThrowsMessage<Exception>(testing::HasSubstr(text));
}

}  // namespace rankwise::runtime
