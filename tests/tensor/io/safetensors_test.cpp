#include "tensor/io/safetensors.hpp"

#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <fstream>
#include <numeric>
#include <thread>

#include "base/error.hpp"
#include "process/scratch_folder.hpp"

namespace rankwise::tensor {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::string file_of(const std::string& header, const std::string& data) {
  std::string prefix;
  for (size_t shift = 0; shift < 64; shift += 8) {
    prefix += static_cast<char>(header.size() >> shift);
  }
  return prefix + header + data;
}

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  const std::string& offsets) {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}";
}

TensorView view_of(const std::vector<float>& values) {
  return {DType::kF32, {std::ssize(values)}, reinterpret_cast<const std::byte*>(values.data())};
}

class Safetensors : public testing::Test {
 protected:
  [[nodiscard]] fs::path file() const { return folder_.path / "t.safetensors"; }
  [[nodiscard]] auto files() const { return std::distance(fs::directory_iterator(folder_.path), {}); }
  void put(const std::string& bytes) const { std::ofstream(file(), std::ios::binary) << bytes; }

  void expect_refusal(const std::string& reason) const {
    EXPECT_THAT([&] { map_safetensors(file()); },
                ThrowsMessage<base::Error>(AllOf(HasSubstr(file().string()), HasSubstr(reason))));
  }
  void expect_refusal(const std::string& entries, size_t bytes, const std::string& reason) const {
    put(file_of("{" + entries + "}", std::string(bytes, '\0')));
    expect_refusal(reason);
  }

 private:
  process::ScratchFolder folder_;
};

TEST_F(Safetensors, ReadsValuesOfFourAndSixBitsAsBytes) {
  put(file_of("{" + entry("a", "F4", "[3,4]", "[0,6]") + "," + entry("b", "F6_E2M3", "[2,2]", "[6,9]") + "}",
              std::string(9, '\1')));
  const auto tensors = map_safetensors(file());
  EXPECT_EQ(tensors.at("a").dtype, DType::kU8);
  EXPECT_EQ(tensors.at("a").shape, (Shape{3, 2}));
  EXPECT_EQ(tensors.at("b").shape, (Shape{3}));
  expect_refusal(entry("a", "F4", "[3]", "[0,2]"), 2, "whole bytes");
}

TEST_F(Safetensors, ReadsSeveralTensorsWithMetadataAndUnalignedData) {
  put(file_of(R"({"__metadata__":{"note":"\"[[[["},)" + entry("b", "F32", "[]", "[1,5]") + "," +
                  entry("a", "U8", "[1]", "[0,1]") + "," + entry("c", "I64", "[3,0]", "[1,1]") + "}",
              std::string("\x07\x00\x00\xC0\x3F", 5)));
  const auto tensors = map_safetensors(file());
  ASSERT_EQ(tensors.size(), 3U);
  EXPECT_EQ(tensors.at("a").at(0), 7);
  EXPECT_EQ(tensors.at("b").at(0), 1.5);
  EXPECT_EQ(tensors.at("c").shape, (Shape{3, 0}));
}

TEST_F(Safetensors, WritesTheHeaderPaddedSoThatTheDataIsAligned) {
  write_safetensors(file(), "w", view_of({1.5F}));
  std::string header = R"({"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}})";
  header.resize(64 - 8, ' ');
  EXPECT_EQ(process::text_of(file()), file_of(header, std::string("\x00\x00\xC0\x3F", 4)));
}

TEST_F(Safetensors, ATensorOfAnySizeOutlivesItsFile) {
  for (const size_t count : {0U, 5U, 100'000U}) {
    std::vector<float> values(count);
    std::iota(values.begin(), values.end(), 1.0F);
    write_safetensors(file(), "a \"name\"\n", view_of(values));
    const Tensor tensor = map_safetensors(file()).at("a \"name\"\n");
    fs::remove(file());
    ASSERT_EQ(tensor.shape, Shape{std::ssize(values)});
    for (std::int64_t i = 0; i < tensor.numel(); ++i) {
      ASSERT_EQ(tensor.at(i), static_cast<double>(i + 1));
    }
  }
}

TEST_F(Safetensors, RefusesAFileCutAtAnyByte) {
  const std::string whole = file_of("{" + entry("w", "F32", "[2]", "[0,8]") + "}", "12345678");
  for (size_t size = 0; size < whole.size(); ++size) {
    put(whole.substr(0, size));
    expect_refusal("truncated");
  }
}

TEST_F(Safetensors, RefusesHeadersThatAreNotAShallowJsonObject) {
  put("PK\x03\x04 a zip archive");
  expect_refusal("the format allows");
  put(file_of("{\"w\":", ""));
  expect_refusal("not a JSON object");
  put(file_of("[]", ""));
  expect_refusal("not a JSON object");
  put(file_of(std::string(1'000'000, '['), ""));
  expect_refusal("nested too deeply");
}

TEST_F(Safetensors, RefusesMislabelledTensors) {
  expect_refusal(R"("w":3)", 0, "\"dtype\" is missing");
  expect_refusal(entry("w", "F31", "[1]", "[0,4]"), 4, "tensor \"w\": unknown dtype");
  expect_refusal(entry("w", "F32", "[3]", "[0,8]"), 8, "need 12 bytes, but it has 8");
  expect_refusal(entry("w", "F32", "1", "[0,4]"), 4, "not a list");
  expect_refusal(entry("w", "F32", "[-1,-1]", "[0,4]"), 4, "must hold integers");
  expect_refusal(entry("w", "F32", "[1.0]", "[0,4]"), 4, "must hold integers");
  expect_refusal(entry("w", "F32", "[1]", "[4,0]"), 4, "a start and an end");
  expect_refusal(entry("w", "F32", "[1]", "[0]"), 4, "a start and an end");
}

TEST_F(Safetensors, RefusesShapesThatOverflow) {
  expect_refusal(entry("w", "F32", "[4294967296,4294967296]", "[0,0]"), 0, "overflows");
  expect_refusal(entry("w", "F32", "[0,4611686018427387904]", "[0,0]"), 0, "overflows");
  expect_refusal(entry("w", "U8", "[18446744073709551615]", "[0,0]"), 0, "must hold integers");
}

TEST_F(Safetensors, RefusesDataThatIsSharedOrUnclaimed) {
  const std::string first = entry("a", "U8", "[2]", "[0,2]");
  expect_refusal(first + "," + entry("b", "U8", "[2]", "[1,3]"), 3, "overlap at byte 1");
  expect_refusal(first + "," + entry("a", "U8", "[2]", "[2,4]"), 4, "belong to no tensor");
  expect_refusal(first, 5, "bytes 2-4");
}

TEST_F(Safetensors, RefusesWhatIsNotAFileWithoutWaiting) {
  expect_refusal("No such file or directory");
  ASSERT_EQ(::mkfifo(file().c_str(), 0600), 0);
  expect_refusal("not a regular file");
}

TEST_F(Safetensors, AWriteThatRunsOutOfRoomGivesTheReasonAndKeepsTheOldFile) {
  write_safetensors(file(), "old", view_of({1}));
  rlimit before{};
  ASSERT_EQ(::getrlimit(RLIMIT_FSIZE, &before), 0);
  const rlimit small{1000, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(::setrlimit(RLIMIT_FSIZE, &small), 0);
  EXPECT_THAT([&] { write_safetensors(file(), "new", view_of(std::vector<float>(10'000))); },
              ThrowsMessage<base::Error>("cannot write " + file().string() + ": File too large"));
  ASSERT_EQ(::setrlimit(RLIMIT_FSIZE, &before), 0);
  ASSERT_NE(std::signal(SIGXFSZ, handler), SIG_ERR);
  EXPECT_EQ(files(), 1);
  EXPECT_TRUE(map_safetensors(file()).contains("old"));
}

TEST_F(Safetensors, WritersOfOneFileNeverExposeAPartOfIt) {
  const auto write_and_read = [&](float value) {
    for (int i = 0; i < 20; ++i) {
      write_safetensors(file(), "w", view_of(std::vector<float>(10'000, value)));
      const Tensor tensor = map_safetensors(file()).at("w");
      EXPECT_EQ(tensor.at(0), tensor.at(9'999));
    }
  };
  {
    const std::jthread other(write_and_read, 1.0F);
    write_and_read(2.0F);
  }
  EXPECT_EQ(files(), 1);
}

}  // namespace
}  // namespace rankwise::tensor
