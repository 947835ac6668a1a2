#include "tensor/memory_region.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

#include "tensor/strided.hpp"

namespace rankwise::tensor {
namespace {

struct RegionAndBytes {
  MemoryRegion region;
  std::set<std::int64_t> bytes;
};

RegionAndBytes random_region(std::mt19937& random) {
  const auto below = [&](unsigned limit) { return static_cast<std::int64_t>(random() % limit); };
  Shape shape(below(4));
  Shape strides(shape.size());
  std::ranges::generate(shape, [&] { return below(5); });
  std::ranges::generate(strides, [&] { return below(9); });
  const std::int64_t address = below(40);
  const std::int64_t width = 1 + below(2);
  RegionAndBytes sample{MemoryRegion(address, shape, strides, width), {}};
  for (std::int64_t i = 0; i < numel_of(shape); ++i) {
    const Shape index = unravel(i, shape);
    const std::int64_t offset = std::inner_product(index.begin(), index.end(), strides.begin(), std::int64_t{0});
    sample.bytes.insert({address + (offset * width), address + (offset * width) + width - 1});
  }
  return sample;
}

TEST(MemoryRegion, OverlapsExactlyWhenAByteIsShared) {
  std::mt19937 random(1);
  int shared = 0;
  int covered = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    const RegionAndBytes a = random_region(random);
    const RegionAndBytes b = random_region(random);
    const bool shares = std::ranges::any_of(a.bytes, [&](std::int64_t byte) { return b.bytes.contains(byte); });
    ASSERT_EQ(a.region.overlaps(b.region), shares) << "trial " << trial;
    ASSERT_TRUE(!a.region.covers(b.region) || std::ranges::includes(a.bytes, b.bytes)) << "trial " << trial;
    shared += shares ? 1 : 0;
    covered += shares && a.region.covers(b.region) ? 1 : 0;
  }
  EXPECT_GT(shared, 200);
  EXPECT_GT(covered, 20);
}

TEST(MemoryRegion, TellsTheColumnsOfAHugeMatrixApartAtOnce) {
  const auto columns = [](std::int64_t first) { return MemoryRegion(4 * first, Shape{1LL << 40, 2}, Shape{8, 1}, 4); };
  EXPECT_FALSE(columns(0).overlaps(columns(2)));
  EXPECT_TRUE(columns(0).overlaps(columns(1)));
}

}  // namespace
}  // namespace rankwise::tensor
