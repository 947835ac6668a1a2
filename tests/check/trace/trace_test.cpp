#include <gmock/gmock.h>

#include <array>
#include <fstream>
#include <nlohmann/json.hpp>

#include "check/trace/reader.hpp"
#include "check/trace/settings.hpp"
#include "check/trace/writer.hpp"

namespace rankwise::check {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

class Trace : public ::testing::Test {
 protected:
  void SetUp() override { begin_trace(folder_, {.command = {"train.py"}, .steps = 3}); }
  void TearDown() override { fs::remove_all(root_); }

  static json tensor_event(const json& changes) {
    json event{{"event", "tensor"}, {"key", "w"},     {"role", "initial"}, {"round", 0},
               {"name", "w"},       {"dtype", "F32"}, {"shape", {2}},      {"hash", "ab"}};
    event.update(changes);
    return event;
  }

  fs::path root_ = fs::temp_directory_path() / ("rankwise-trace-test-" + std::to_string(::getpid()));
  fs::path folder_ = root_ / "first";
  std::array<float, 2> values_{1, 2};
  tensor::TensorView tensor_{
      .dtype = tensor::DType::kF32, .shape = {2}, .data = reinterpret_cast<const std::byte*>(values_.data())};
};

TEST_F(Trace, TheHashTellsShapesAndDtypesApart) {
  EXPECT_NE(hash_of(tensor_), hash_of({.dtype = tensor::DType::kF32, .shape = {1, 2}, .data = tensor_.data}));
  EXPECT_NE(hash_of(tensor_), hash_of({.dtype = tensor::DType::kI32, .shape = {2}, .data = tensor_.data}));
}

TEST_F(Trace, ATensorThatANeighbourHasIsLinkedAndOutlivesIt) {
  const std::string hash = hash_of(tensor_);
  TensorStore(folder_).add(hash, tensor_);
  begin_trace(root_ / "second", {});
  const TensorStore second(root_ / "second", {folder_});
  second.add(hash, tensor_);
  EXPECT_EQ(fs::hard_link_count(second.file_of(hash)), 2U);
  fs::remove_all(folder_);
  EXPECT_EQ(second.open(hash).at(1), 2);
}

TEST_F(Trace, ALaterEventReplacesAnEarlierOneAndAHalfWrittenOneIsLeftOut) {
  EventLog log(folder_, 0, 1);
  log.append(tensor_event(json::object()));
  log.append({{"event", "of a later release"}});
  log.append(tensor_event({{"hash", "cd"}}));
  std::ofstream(log.file(), std::ios::app) << R"({"event": "end", "sto)";
  const RankLog read = read_log(log.file());
  ASSERT_EQ(read.tensors.size(), 1U);
  EXPECT_EQ(read.tensors[0].hash, "cd");
  EXPECT_FALSE(read.ended);
}

TEST_F(Trace, ASecondGroupOfRanksIsARunOfItsOwn) {
  for (const int rank : {0, 1, 1, 0}) {
    const EventLog log(folder_, rank, 2);
  }
  const auto runs = read_trace(folder_);
  ASSERT_EQ(runs.size(), 2U);
  EXPECT_EQ(runs[1].ranks.size(), 2U);
  EXPECT_EQ(runs[1].ranks[0].job, 1);
}

TEST_F(Trace, MalformedEventsAndThoseThatWouldReadOutsideATensorOrTheFolderAreRefused) {
  for (const char* change :
       {R"({"hash": "../../x"})", R"({"role": "loss", "hash": ""})", R"({"role": 3})", R"({"shape": [-1]})",
        R"({"shape": [4294967296, 4294967296]})", R"({"placement": {"whole": [3], "held": [[[2, 2]]]}})",
        R"({"placement": {"whole": [8], "held": [[[0, 3]]]}})"}) {
    EventLog log(folder_, 0, 1);
    log.append(tensor_event(json::parse(change)));
    EXPECT_THAT([&] { read_log(log.file()); }, ThrowsMessage<base::Error>(HasSubstr("damaged at line 2"))) << change;
  }
}

TEST(RecordSettingsText, ReadsBackWithAndWithoutTheOptionalFields) {
  const RecordSettings full{
      .out = "a", .baseline = "b", .norm_error = 0.5, .unclipped_iteration = 2, .replay_file = "c"};
  for (const RecordSettings& settings : {RecordSettings{}, full}) {
    EXPECT_EQ(to_text(parse_record_settings(to_text(settings))), to_text(settings));
  }
  EXPECT_THAT(to_text(full), HasSubstr(R"("unclipped_round":2)"));
}

}  // namespace
}  // namespace rankwise::check
