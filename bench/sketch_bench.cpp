// The sketch of a large tensor, beside the time that it takes merely to read it.

#include <benchmark/benchmark.h>

#include <chrono>
#include <cstring>

#include "base/threads.hpp"
#include "check/trace/store.hpp"
#include "filled.hpp"
#include "tensor/sketch/sketch.hpp"

namespace rankwise {
namespace {

double seconds_of(const auto& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// The C library's memchr is vectorised for this processor, and reads to the end what lacks the byte that it looks for.
void plain_read(const tensor::TensorView& view) {
  constexpr size_t kChunkBytes = size_t{1} << 20U;
  base::for_each_chunk(view.bytes() / kChunkBytes, [&](size_t i) {
    const void* found = std::memchr(view.data + (i * kChunkBytes), kAbsentByte, kChunkBytes);
    benchmark::DoNotOptimize(found);
  });
}

// The three take turns, so that a change in the machine's speed falls on all alike.
void sketch(benchmark::State& state, tensor::DType dtype, std::int64_t columns) {
  const std::vector<std::uint64_t> words = filled(dtype, 1);
  const tensor::TensorView view{
      dtype, {kElements / columns, columns}, reinterpret_cast<const std::byte*>(words.data())};
  double reading = 0;
  double sketching = 0;
  double hashing = 0;
  for ([[maybe_unused]] auto iteration : state) {
    reading += seconds_of([&] { plain_read(view); });
    const double seconds =
        seconds_of([&] { benchmark::DoNotOptimize(sketch_of(view, tensor::SketchFrame::of(view.shape, 1))); });
    hashing += seconds_of([&] { benchmark::DoNotOptimize(check::hash_of(view)); });
    sketching += seconds;
    state.SetIterationTime(seconds);
  }
  state.SetBytesProcessed(state.iterations() * static_cast<std::int64_t>(view.bytes()));
  state.counters["over_read"] = sketching / reading;
  state.counters["hash_over_read"] = hashing / reading;
}

#define RANKWISE_BENCHMARK_DTYPE(name, dtype)                                                           \
  BENCHMARK_CAPTURE(sketch, name##_by_768, dtype, 768)->UseManualTime()->Unit(benchmark::kMillisecond); \
  BENCHMARK_CAPTURE(sketch, name##_by_4096, dtype, 4096)->UseManualTime()->Unit(benchmark::kMillisecond)

RANKWISE_BENCHMARK_DTYPE(float32, tensor::DType::kF32);
RANKWISE_BENCHMARK_DTYPE(bfloat16, tensor::DType::kBF16);
RANKWISE_BENCHMARK_DTYPE(float16, tensor::DType::kF16);

}  // namespace
}  // namespace rankwise

BENCHMARK_MAIN();
