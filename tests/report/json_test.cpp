#include <gtest/gtest.h>

#include <limits>
#include <nlohmann/json.hpp>

#include "sample_report.hpp"

namespace rankwise::report {
namespace {

using nlohmann::json;

TEST(Json, HasTheReleasedFieldsAndOmitsTensorRowsAndErrorMaps) {
  json expected = json::parse(R"json({
    "schema": 1, "verdict": "mismatch", "reason": null, "compared": 412, "not_compared": 3, "sensitivity": 2.4e-6,
    "first": {"run": "actual", "cause": "transport", "ranks": [2, 3], "step": 0, "phase": "init",
              "name": "proj.weight", "summary": "scatter #1 delivered other bytes than rank 0 sent",
              "model": null, "operator": null, "source": null, "shape": [10, 16],
              "error": 0.71, "noise": 1.2e-7, "links": [],
              "details": [{"label": "where", "text": "columns 8-15 (80 of 160 elements)"},
                          {"label": "called at", "text": "train.py:41 in shard_weight"}]},
    "subject": "4 ranks against 1 rank", "consequences": 57, "neutralised": ["dropout"],
    "notes": ["one thread in every run"], "command": ["rankwise", "check", "-n", "4", "train.py"],
    "out": "runs/a", "peak_memory": [], "basis": null, "warnings": [], "unchecked": []})json");
  expected["findings"] = json::array({expected["first"]});
  EXPECT_EQ(json::parse(render_json(sample_mismatch())), expected);
}

TEST(Json, AWarningHasTheFormOfAFindingAndEveryUncheckedItemIsListed) {
  Report report = sample_mismatch();
  report.warnings = report.findings;
  report.unchecked.assign(100, {"gate", "its gradient was only zero"});
  const json written = json::parse(render_json(report));
  EXPECT_EQ(written.at("warnings"), written.at("findings"));
  EXPECT_EQ(written.at("unchecked").size(), 100);
  EXPECT_EQ(written.at("unchecked").back(), json({{"name", "gate"}, {"why", "its gradient was only zero"}}));
}

TEST(Json, WhatIsAbsentIsNullAndListsStayLists) {
  Report report;
  report.reason = "nothing was compared";
  const json empty = json::parse(render_json(report));
  EXPECT_EQ(empty.at("reason"), "nothing was compared");
  EXPECT_TRUE(empty.at("first").is_null());
  EXPECT_TRUE(empty.at("sensitivity").is_null());
  EXPECT_EQ(empty.at("findings"), json::array());

  report.findings.emplace_back();
  const json first = json::parse(render_json(report)).at("first");
  EXPECT_EQ(first.at("ranks"), json::array());
  for (const char* field : {"step", "phase", "name", "shape", "error", "noise"}) {
    EXPECT_TRUE(first.at(field).is_null()) << field;
  }
}

TEST(Json, NumbersThatAreNotFiniteBecomeNull) {
  Report report = sample_mismatch();
  report.sensitivity = std::numeric_limits<double>::quiet_NaN();
  report.findings.front().error = std::numeric_limits<double>::infinity();
  const json parsed = json::parse(render_json(report));
  EXPECT_TRUE(parsed.at("sensitivity").is_null());
  EXPECT_TRUE(parsed.at("first").at("error").is_null());
}

TEST(Json, KeepsUsersTextAndReplacesInvalidBytes) {
  const json parsed = json::parse(render_json(sample_filled_with("\"層\x1b\n\xff")));
  EXPECT_EQ(parsed.at("first").at("name"), "\"層\x1b\n\uFFFD");
}

}  // namespace
}  // namespace rankwise::report
