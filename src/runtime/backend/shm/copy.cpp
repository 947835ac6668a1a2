#include "runtime/backend/shm/copy.hpp"

#include <cstdint>
#include <cstring>

#include "runtime/backend/shm/segment.hpp"

// ThreadSanitizer does not see streaming stores.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define RANKWISE_STREAMS 1
#include <emmintrin.h>
#endif

namespace rankwise::shm {
namespace {

constexpr size_t kBeyondCache = size_t{8} << 20U;
constexpr size_t kTimedPiece = size_t{16} << 10U;
constexpr unsigned kTrialPeriod = 32;

/// Streaming also slows the reader, who must then go to memory.
constexpr double kStreamingHandicap = 1.5;

void stream(const std::byte* from, std::byte* to, size_t bytes) {
#ifdef RANKWISE_STREAMS
  size_t done = std::min(bytes, -reinterpret_cast<std::uintptr_t>(to) % kLine);
  std::memcpy(to, from, done);
  for (; done + kLine <= bytes; done += kLine) {
    const auto* source = reinterpret_cast<const __m128i*>(from + done);
    auto* target = reinterpret_cast<__m128i*>(to + done);
#pragma GCC unroll 4
    for (size_t i = 0; i < kLine / sizeof(__m128i); ++i) {
      _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
    }
  }
  std::memcpy(to + done, from + done, bytes - done);
  // No release orders these stores.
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

void CopierIn::copy(Bytes from, std::byte* to) {
  for (; from.size() >= kTimedPiece; from = from.subspan(kTimedPiece), to += kTimedPiece) {
    const bool streams = (plain_ > kStreamingHandicap * streamed_) != (++pieces_ % kTrialPeriod == 0);
    const Clock::time_point start = Clock::now();
    if (streams) {
      stream(from.data(), to, kTimedPiece);
    } else {
      std::memcpy(to, from.data(), kTimedPiece);
    }
    const double taken = std::chrono::duration<double, std::nano>(Clock::now() - start).count() / kTimedPiece;
    // A page fault or an interrupt must not count for much.
    double& recent = streams ? streamed_ : plain_;
    recent = recent == 0 ? taken : (recent + std::min(taken, 2 * recent)) / 2;
  }
  if (!from.empty()) {
    std::memcpy(to, from.data(), from.size());
  }
}

}  // namespace rankwise::shm
