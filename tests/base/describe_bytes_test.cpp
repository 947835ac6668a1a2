#include "base/describe_bytes.hpp"

#include <gtest/gtest.h>

namespace rankwise::base {
namespace {

TEST(DescribeBytes, ChangesItsFormWhereRoundingWouldAddADigit) {
  EXPECT_EQ(describe_bytes(400'000), "0.4 MB");
  EXPECT_EQ(describe_bytes(9'940'000), "9.9 MB");
  EXPECT_EQ(describe_bytes(9'960'000), "10 MB");
  EXPECT_EQ(describe_bytes(999'400'000), "999 MB");
  EXPECT_EQ(describe_bytes(999'600'000), "1.0 GB");
}

}  // namespace
}  // namespace rankwise::base
