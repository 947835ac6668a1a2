#include "runtime/backend/shm/copy.hpp"

#include <cstring>

#include "runtime/backend/shm/segment.hpp"

// ThreadSanitizer does not see streaming stores.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define RANKWISE_STREAMS 1
#include <emmintrin.h>
#endif

namespace rankwise::runtime {
namespace {

constexpr size_t kBeyondCache = size_t{8} << 20U;
constexpr size_t kTimedPiece = size_t{16} << 10U;
constexpr unsigned kTrialPeriod = 32;

/// Streaming also slows the reader, which must then load from memory.
constexpr double kStreamingPenalty = 1.5;

void stream(const std::byte* from, std::byte* to, size_t bytes) {
#ifdef RANKWISE_STREAMS
  size_t done = std::min(bytes, -reinterpret_cast<std::uintptr_t>(to) % kCacheLine);
  std::memcpy(to, from, done);
  for (; done + kCacheLine <= bytes; done += kCacheLine) {
    const auto* source = reinterpret_cast<const __m128i*>(from + done);
    auto* target = reinterpret_cast<__m128i*>(to + done);
#pragma GCC unroll 4
    for (size_t i = 0; i < kCacheLine / sizeof(__m128i); ++i) {
      _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
    }
  }
  std::memcpy(to + done, from + done, bytes - done);
  // A release store does not order streaming stores.
  _mm_sfence();
#else
  std::memcpy(to, from, bytes);
#endif
}

}  // namespace

void copy_out(const std::byte* from, Bytes to, size_t total) {
  if (to.empty() || to.data() == from) {
    return;
  }
  if (total >= kBeyondCache) {
    stream(from, to.data(), to.size());
  } else {
    std::memcpy(to.data(), from, to.size());
  }
}

void AdaptiveCopier::copy(Bytes from, std::byte* to) {
  for (; from.size() >= kTimedPiece; from = from.subspan(kTimedPiece), to += kTimedPiece) {
    const bool streams = (plain_ > kStreamingPenalty * streamed_) != (++pieces_ % kTrialPeriod == 0);
    const Clock::time_point start = Clock::now();
    if (streams) {
      stream(from.data(), to, kTimedPiece);
    } else {
      std::memcpy(to, from.data(), kTimedPiece);
    }
    const double taken = std::chrono::duration<double, std::nano>(Clock::now() - start).count() / kTimedPiece;
    // The cap limits the effect of a page fault or an interrupt.
    double& recent = streams ? streamed_ : plain_;
    recent = recent == 0 ? taken : (recent + std::min(taken, 2 * recent)) / 2;
  }
  if (!from.empty()) {
    std::memcpy(to, from.data(), from.size());
  }
}

}  // namespace rankwise::runtime
