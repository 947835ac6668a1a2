#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>

namespace rankwise {

/// Counts the bytes of all CPU tensors that are made from its first use on.
class PeakMemory final : public c10::Allocator {
 public:
  static PeakMemory& installed() {
    static PeakMemory allocator;
    c10::SetCPUAllocator(&allocator, 200);
    return allocator;
  }

  /// The most bytes that were alive at once during `body`, beyond those before it.
  template <typename Body>
  std::int64_t during(const Body& body) {
    const std::int64_t before = alive_.load();
    peak_.store(before);
    body();
    return peak_.load() - before;
  }

  c10::DataPtr allocate(size_t bytes) override {
    auto* block = static_cast<std::int64_t*>(c10::alloc_cpu(bytes + 64));
    *block = static_cast<std::int64_t>(bytes);
    peak_.store(std::max(peak_.load(), alive_ += *block));
    return {block + 8, block + 8, &release, c10::kCPU};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t count) const override { default_copy_data(to, from, count); }

 private:
  static void release(void* data) {
    std::int64_t* block = static_cast<std::int64_t*>(data) - 8;
    alive_ -= *block;
    c10::free_cpu(block);
  }

  static inline std::atomic<std::int64_t> alive_{0};
  static inline std::atomic<std::int64_t> peak_{0};
};

}  // namespace rankwise
