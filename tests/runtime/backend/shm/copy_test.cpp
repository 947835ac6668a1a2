#include "runtime/backend/shm/copy.hpp"

#include <gtest/gtest.h>

#include <vector>

namespace rankwise::runtime {
namespace {

TEST(Copy, StreamedAndPlainCopiesAreWholeAndStayInBoundsAtAnyAlignment) {
  std::vector<std::byte> source(1'200'000);
  std::ranges::generate(source, [i = 0U]() mutable { return static_cast<std::byte>(1 + (++i % 251)); });
  AdaptiveCopier copier;
  for (const size_t start : {0, 1, 63, 64}) {
    for (const size_t bytes : {0, 1, 64, 129, 16'385, 1'100'001}) {
      const Bytes from = std::span(source).subspan(3, bytes);
      std::vector<std::byte> expected(start + bytes + 64);
      std::vector<std::byte> in = expected;
      std::vector<std::byte> out = expected;
      std::ranges::copy(from, expected.data() + start);
      copier.copy(from, in.data() + start);
      copy_out(from.data(), std::span(out).subspan(start, bytes), size_t{1} << 30U);
      EXPECT_TRUE(in == expected && out == expected) << bytes << " bytes at " << start;
    }
  }
}

}  // namespace
}  // namespace rankwise::runtime
