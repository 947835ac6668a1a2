// The distance between two large tensors, beside the time that it takes merely to read them.

#include <benchmark/benchmark.h>

#include <cstdint>
#include <cstring>
#include <vector>

#include "base/threads.hpp"
#include "filled.hpp"
#include "tensor/compare/distance.hpp"

namespace rankwise {
namespace {

void count_bytes(benchmark::State& state, tensor::DType dtype) {
  state.SetBytesProcessed(state.iterations() * 2 * kElements * static_cast<std::int64_t>(tensor::size_of(dtype)));
}

// The C library's memcmp is vectorised for this processor, and reads equal buffers to their end.
void plain_read(benchmark::State& state, tensor::DType dtype) {
  constexpr size_t kChunkWords = size_t{1} << 17U;
  const std::vector<std::uint64_t> actual = filled(dtype, 1);
  const std::vector<std::uint64_t> reference = filled(dtype, 1);
  for ([[maybe_unused]] auto iteration : state) {
    base::for_each_chunk(actual.size() / kChunkWords, [&](size_t i) {
      int order =
          std::memcmp(&actual[i * kChunkWords], &reference[i * kChunkWords], kChunkWords * sizeof(std::uint64_t));
      benchmark::DoNotOptimize(order);
    });
  }
  count_bytes(state, dtype);
}

void measure(benchmark::State& state, tensor::DType dtype, std::int64_t row_length, bool equal) {
  const std::vector<std::uint64_t> actual = filled(dtype, 1);
  const std::vector<std::uint64_t> reference = filled(dtype, equal ? 1 : 2);
  const auto view_of = [&](const std::vector<std::uint64_t>& words) {
    return tensor::TensorView{
        dtype, {kElements / row_length, row_length}, reinterpret_cast<const std::byte*>(words.data())};
  };
  for ([[maybe_unused]] auto iteration : state) {
    tensor::Distance result = tensor::distance(view_of(actual), view_of(reference));
    benchmark::DoNotOptimize(result);
  }
  count_bytes(state, dtype);
}

void long_rows(benchmark::State& state, tensor::DType dtype) { measure(state, dtype, 4096, false); }
void rows_of_32(benchmark::State& state, tensor::DType dtype) { measure(state, dtype, 32, false); }
void same_bits(benchmark::State& state, tensor::DType dtype) { measure(state, dtype, 4096, true); }

#define RANKWISE_BENCHMARK_DTYPE(name, dtype)                                               \
  BENCHMARK_CAPTURE(plain_read, name, dtype)->UseRealTime()->Unit(benchmark::kMillisecond); \
  BENCHMARK_CAPTURE(long_rows, name, dtype)->UseRealTime()->Unit(benchmark::kMillisecond);  \
  BENCHMARK_CAPTURE(rows_of_32, name, dtype)->UseRealTime()->Unit(benchmark::kMillisecond); \
  BENCHMARK_CAPTURE(same_bits, name, dtype)->UseRealTime()->Unit(benchmark::kMillisecond)

RANKWISE_BENCHMARK_DTYPE(float32, tensor::DType::kF32);
RANKWISE_BENCHMARK_DTYPE(bfloat16, tensor::DType::kBF16);
RANKWISE_BENCHMARK_DTYPE(float16, tensor::DType::kF16);
RANKWISE_BENCHMARK_DTYPE(float64, tensor::DType::kF64);

}  // namespace
}  // namespace rankwise

BENCHMARK_MAIN();
