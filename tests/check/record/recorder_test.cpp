#include "check/record/recorder.hpp"

#include <gmock/gmock.h>

#include <array>
#include <nlohmann/json.hpp>

#include "base/json_lines.hpp"

namespace rankwise::check {
namespace {

using ::testing::ElementsAre;
using ::testing::Pair;

constexpr bool kPython = true;
constexpr bool kCpp = false;

class RecorderTest : public ::testing::Test {
 protected:
  void SetUp() override { begin_trace(folder_, {}); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  Recorder start(bool is_python, RecordSettings settings = {}) {
    settings.out = folder_;
    return {settings, {is_python, [] { return std::pair(0, 1); }, [this](const std::string& text) { error_ = text; }}};
  }
  RankLog read(int job = 0) { return read_log(folder_ / log_name(0, 1, job)); }

  std::filesystem::path folder_ =
      std::filesystem::temp_directory_path() / ("rankwise-recorder-test-" + std::to_string(::getpid()));
  std::string error_;
  std::array<float, 2> data_{1, 2};
  LocalTensor values_{[this] {
    return tensor::TensorView{tensor::DType::kF32, {2}, reinterpret_cast<const std::byte*>(data_.data())};
  }};
};

TEST_F(RecorderTest, WritesTheKeysAndFieldsOfTraceVersionOne) {
  Recorder recorder = start(kCpp);
  recorder.record_initial_weight(0, "w", {"tied"}, {values_.to_host, 2, Placement{{4}, {{{2, 2}}}, true}});
  recorder.next_iteration();
  recorder.begin_call(0, "", nullptr);
  const ActiveCall call = recorder.begin_call(0, "", nullptr);
  recorder.record_activation(Role::kOutput, call, "0", {values_.to_host, 2, Placement{{2}, {{{0, 2}}}}}, true);
  recorder.end_call(call, "Net", {0}, true);
  recorder.record_output_gradient(call, "0", values_);
  recorder.record_gradient(0, "w", true, true, std::nullopt);
  EXPECT_TRUE(recorder.record_state(Role::kUpdated, 0, "w", true, values_));
  EXPECT_FALSE(recorder.record_state(Role::kUpdated, 0, "w", true, values_));
  recorder.record_step("optimizer", std::vector{0.5});

  nlohmann::json events;
  base::read_json_lines(folder_ / "rank-0-of-1.jsonl", [&](nlohmann::json event) {
    std::ranges::for_each(std::array{"time", "hash", "dtype", "shape"}, [&](const char* key) { event.erase(key); });
    events.push_back(event);
  });
  EXPECT_EQ(events, nlohmann::json::parse(R"([{"event": "start", "rank": 0, "world": 1, "job": 0},
    {"event": "tensor", "round": 0, "key": "initial/0/w", "role": "initial", "model": 0, "name": "w",
     "aliases": ["tied"], "placement": {"whole": [4], "held": [[[2, 2]]], "flat": true}},
    {"event": "tensor", "round": 1, "key": "1/call/0/#1/output/0", "role": "output", "model": 0, "name": "", "call": 1,
     "slot": "0", "computed": true, "placement": {"whole": [2], "held": [[[0, 2]]], "summed_over": [], "weight": 1}},
    {"event": "call", "round": 1, "id": 1, "parent": -1, "pass": 1, "model": 0, "name": "", "type": "Net",
     "sources": [0], "grad": true, "staged": false, "mark": false},
    {"event": "tensor", "round": 1, "key": "1/call/0/#1/output/0/gradient", "role": "output_gradient", "name": ""},
    {"event": "tensor", "round": 1, "key": "1/unclipped/0/w", "role": "gradient", "model": 0, "name": "w",
     "held": true},
    {"event": "tensor", "round": 1, "key": "1/updated/0/w", "role": "updated", "model": 0, "name": "w", "held": true,
     "still": true},
    {"event": "step", "round": 1, "step": 0, "kind": "optimizer", "learning_rates": [0.5]}])"));
}

TEST_F(RecorderTest, AnObservationOfANewKindIsWrittenAndReadBack) {
  start(kPython).record_state(Role::named("buffer"), 0, "norm.running_mean", false, values_);
  const rankwise::check::Run run = read_trace(folder_).at(0);
  const TensorEvent& event = run.ranks.at(0).tensors.at(0);
  EXPECT_EQ(event.key, "0/buffer/0/norm.running_mean");
  EXPECT_EQ(event.role, Role("buffer"));
  EXPECT_EQ(run.open(event).at(1), 2);
}

TEST_F(RecorderTest, GlobsSelectSubtreesAndAliasesInTheSyntaxOfEachLanguage) {
  for (const bool is_python : {kPython, kCpp}) {
    const Recorder recorder = start(is_python, {.include = {"body.[^0]"}, .exclude = {"*.bias"}});
    EXPECT_EQ(recorder.selects("body.0.weight"), is_python);
    EXPECT_EQ(recorder.selects("body.1.weight"), !is_python);
    EXPECT_FALSE(recorder.selects("body.0.bias", {"body.1.bias", "head"}));
    EXPECT_TRUE(recorder.selects("head", {"body.0", "body.1"}));
  }
}

TEST_F(RecorderTest, EvaluationsAreCappedInEachIterationAndOnlyPythonSaysSo) {
  for (const bool is_python : {kPython, kCpp}) {
    Recorder recorder = start(is_python, {.steps = 1});
    EXPECT_TRUE(recorder.admit_pass(7, "", false));
    EXPECT_FALSE(recorder.admit_pass(7, "", false));
    EXPECT_FALSE(recorder.is_open());
    recorder.next_iteration();
    EXPECT_TRUE(recorder.admit_pass(7, "", false));
    recorder.record_model(0, "Net");
  }
  EXPECT_THAT(read(0).facts, ElementsAre(Pair("evaluations_left_out", "1")));
  EXPECT_THAT(read(1).facts, ElementsAre());
}

TEST_F(RecorderTest, AFailedWriteGoesToTheFrontend) {
  std::filesystem::remove_all(folder_);
  EXPECT_THROW(start(kCpp).note_fact("one_rank"), base::Error);
  EXPECT_THAT(error_, ::testing::HasSubstr("cannot create"));
}

}  // namespace
}  // namespace rankwise::check
