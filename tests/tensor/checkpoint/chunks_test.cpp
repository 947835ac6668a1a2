#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cmath>
#include <numeric>

#include "tensor/checkpoint/bitwise.hpp"
#include "tensor/checkpoint/comparison.hpp"
#include "tensor/checkpoint/pickles.hpp"
#include "tensor/tensors.hpp"

namespace rankwise::tensor {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

/// A file that holds the int32 values 0, 1, 2 and so on.
SharedFile counting_file() {
  std::vector<std::int32_t> values(100'000);
  std::iota(values.begin(), values.end(), 0);
  base::Descriptor fd = temporary_file(0);
  base::write_all(fd.get(), {reinterpret_cast<const char*>(values.data()), 4 * values.size()}, "cannot write");
  return input_file(std::move(fd), "counting");
}

std::string chunk(const char* origin, const char* extent, const char* strides = "4,1", int offset = 0) {
  return fmt::format(R"({{"file":null,"offset":{},"origin":[{}],"extent":[{}],"strides":[{}]}})", offset, origin,
                     extent, strides);
}

Entries parse(const std::string& chunks, const char* shape = "4,4") {
  const std::string line = fmt::format(R"({{"name":"w","dtype":"I32","shape":[{}],"chunks":[{}]}})", shape, chunks);
  return parse_pickle_index(line + "\n{\"end\":true}\n", {"ckpt/.metadata"}, counting_file())[0];
}

TEST(Chunks, ABoxIsAssembledFromChunksWithAnyStrides) {
  const Entries entries = parse(chunk("0,0", "4,1", "20000,1") + "," + chunk("0,1", "4,3", "0,7", 40));
  std::vector<std::int32_t> values(6);
  StoredSource(std::get<StoredTensor>(entries.at("w")))
      .read({{2, 0}, {2, 3}}, reinterpret_cast<std::byte*>(values.data()));
  EXPECT_EQ(values, (std::vector{40000, 10, 17, 60000, 10, 17}));
}

TEST(Chunks, MustCoverTheTensorOnceAndLieInTheirFile) {
  const auto refuses = [](const std::string& chunks, const char* reason, const char* shape = "4,4") {
    EXPECT_THAT([&] { parse(chunks, shape); },
                ThrowsMessage<base::Error>(::testing::AllOf(HasSubstr("ckpt"), HasSubstr(reason))));
  };
  refuses(chunk("0,0", "3,4"), "cover only 12 of its 16");
  refuses(chunk("0,0", "2,4") + "," + chunk("1,0", "2,4"), "overlap at [1, 0]");
  refuses(chunk("1,0", "4,4"), "outside its shape");
  refuses(chunk("0,0", "4,4", "4,1", 399'990), "truncated");
  refuses(chunk("0,0", "1000000,1000000", "0,0"), "repeats", "1000000,1000000");
}

TEST(Chunks, AFileThatShrinksIsAnError) {
  const SharedFile file = counting_file();
  const Entries entries{{"w", whole_tensor(DType::kI32, {100'000}, file, 0)}};
  EXPECT_EQ(compare_checkpoints(entries, entries, {}).verdict, report::Verdict::kIdentical);
  ASSERT_EQ(::ftruncate(file->open().get(), 1000), 0);
  EXPECT_THAT([&] { compare_checkpoints(entries, entries, {}); },
              ThrowsMessage<base::Error>(HasSubstr("counting was truncated")));
}

TEST(Bitwise, FindsANanAndADifferenceInTheLastTile) {
  std::vector<float> actual(2'000'001);
  actual.back() = NAN;
  std::vector<float> expected = actual;
  const StridedSource first({DType::kF32, {3, 666'667}, bytes_of(actual)});
  const StridedSource second({DType::kF32, {3, 666'667}, bytes_of(expected)});
  EXPECT_THAT(compare_bits(first, second), ::testing::FieldsAre(true, true));
  expected.back() = -NAN;
  EXPECT_FALSE(compare_bits(first, second).equal);
}

TEST(Chunks, AnEntryThatCannotBeReadIsNoPass) {
  Entries entries = parse(chunk("0,0", "4,4"));
  entries.emplace("part", Opaque{"a shard"});
  const report::Report report = compare_checkpoints(entries, entries, {});
  EXPECT_EQ(report.verdict, report::Verdict::kInconclusive);
  EXPECT_EQ(report.not_compared, 1);
  EXPECT_THAT(report.reason, HasSubstr("part (a shard)"));
}

}  // namespace
}  // namespace rankwise::tensor
