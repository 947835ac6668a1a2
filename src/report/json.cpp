#include <cmath>
#include <nlohmann/json.hpp>

#include "report/finding_json.hpp"

// The report as JSON. Field names are a released format.
namespace rankwise::report {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kSchema = 1;

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json or_null(const std::optional<double>& number) { return number && std::isfinite(*number) ? Json(*number) : Json(); }

}  // namespace

// The JSON library finds these by argument-dependent lookup, which an unnamed namespace would defeat.
static void to_json(Json& out, const Detail& detail) { out = {{"label", detail.label}, {"text", detail.text}}; }

static void to_json(Json& out, const Unchecked& item) { out = {{"name", item.name}, {"why", item.why}}; }

static void to_json(Json& out, const Finding& finding) {
  out["run"] = finding.run;
  out["cause"] = or_null(std::string(to_string(finding.cause)));
  out["ranks"] = finding.ranks;
  out["step"] = finding.step ? Json(*finding.step) : Json();
  out["phase"] = finding.phase ? Json(to_string(*finding.phase)) : Json();
  out["name"] = or_null(finding.name);
  out["summary"] = or_null(finding.summary);
  out["model"] = or_null(finding.model);
  out["operator"] = or_null(finding.operator_name);
  out["source"] = or_null(finding.source);
  out["shape"] = finding.shape ? Json(*finding.shape) : Json();
  out["error"] = or_null(finding.error);
  out["noise"] = or_null(finding.noise);
  out["links"] = finding.links;
  if (!finding.test.empty() || !finding.log_file.empty()) {
    out["test"] = or_null(finding.test);
    out["alike"] = finding.alike;
    out["command"] = finding.command;
    out["log"] = finding.log_file.empty() ? Json() : Json{{"file", finding.log_file}, {"line", finding.log_line}};
  }
  out["details"] = finding.details;  // A list, because labels may repeat.
}

static void to_json(Json& out, const OperatorRow& row) {
  out = {{"name", row.name},
         {"calls", row.calls},
         {"judged", row.judged},
         {"wrong", row.wrong},
         {"unrepeatable", row.unrepeatable},
         {"worst", or_null(row.worst)}};
}

static void to_json(Json& out, const LinkTable& table) {
  const auto measured = [](double figure) { return figure > 0 ? Json(figure) : Json(); };
  out = {{"backend", table.backend}, {"ranks", Json::array()}, {"links", Json::array()}, {"operations", Json::array()}};
  for (const LinkTable::Rank& rank : table.ranks) {
    out["ranks"].push_back(
        {{"host", or_null(rank.host)}, {"device", or_null(rank.device)}, {"cpus", or_null(rank.cpus)}});
  }
  for (const LinkTable::Link& link : table.links) {
    out["links"].push_back({{"sender", link.sender},
                            {"receiver", link.receiver},
                            {"state", to_string(link.state)},
                            {"latency_seconds", measured(link.latency_seconds)},
                            {"bytes_per_second", measured(link.bytes_per_second)},
                            {"slow", link.slow}});
  }
  for (const LinkTable::Operation& operation : table.operations) {
    out["operations"].push_back({{"name", operation.name},
                                 {"right", operation.right},
                                 {"over_bad_links", operation.over_bad_links},
                                 {"wrong", operation.wrong},
                                 {"lacking", operation.lacking}});
  }
}

static void to_json(Json& out, const Report& report) {
  out["schema"] = kSchema;
  out["verdict"] = to_string(report.verdict);
  out["reason"] = or_null(report.reason);
  out["compared"] = report.compared;
  out["not_compared"] = report.not_compared;
  out["sensitivity"] = or_null(report.sensitivity);
  out["first"] = report.findings.empty() ? Json() : Json(report.findings.front());
  out["findings"] = report.findings;
  out["warnings"] = report.warnings;
  out["unchecked"] = report.unchecked;
  out["basis"] = report.basis ? Json(to_string(*report.basis)) : Json();
  out["subject"] = or_null(report.subject);
  out["consequences"] = report.consequences;
  out["neutralised"] = report.neutralised;
  out["notes"] = report.notes;
  out["command"] = report.command;
  out["out"] = or_null(report.out);
  out["peak_memory"] = report.peak_memory;
  if (report.link_table) {
    out["matrix"] = *report.link_table;
  }
  if (!report.operators.empty()) {
    out["operators"] = report.operators;
  }
  if (report.arguments) {
    out["arguments"] = *report.arguments;
  }
  if (!report.layouts.empty()) {
    out["layouts"] = report.layouts;
  }
}

nlohmann::json json_of(const Finding& finding) { return Json(finding); }

Finding parse_finding(const nlohmann::json& fields) {
  const auto read = [&]<typename Value>(const char* name, std::optional<Value>& value) {
    value = fields.at(name).is_null() ? std::nullopt : std::optional(fields.at(name).get<Value>());
  };
  const auto text = [&](const char* name) {
    return fields.at(name).is_null() ? "" : fields.at(name).get<std::string>();
  };
  Finding finding{.run = text("run"),
                  .cause = cause_named(text("cause")),
                  .ranks = fields.at("ranks"),
                  .name = text("name"),
                  .model = text("model"),
                  .summary = text("summary"),
                  .source = text("source"),
                  .operator_name = text("operator")};
  read("step", finding.step);
  read("shape", finding.shape);
  read("error", finding.error);
  read("noise", finding.noise);
  for (int i = 0; i <= static_cast<int>(Phase::kSave); ++i) {
    finding.phase = to_string(static_cast<Phase>(i)) == text("phase") ? static_cast<Phase>(i) : finding.phase;
  }
  for (const nlohmann::json& detail : fields.at("details")) {
    finding.details.push_back({detail.at("label"), detail.at("text")});
  }
  return finding;
}

std::string render_json(const Report& report) {
  // The output is ASCII only, so that it reads the same in any locale and cannot send control sequences to a terminal.
  return Json(report).dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

}  // namespace rankwise::report
