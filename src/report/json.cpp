#include <cmath>
#include <nlohmann/json.hpp>

#include "report/report.hpp"

// The report as JSON. Field names are a released format.
namespace rankwise::report {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kSchema = 1;

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json or_null(const std::optional<double>& number) { return number && std::isfinite(*number) ? Json(*number) : Json(); }

Json to_json_value(const Finding& finding) {
  Json out;
  out["run"] = finding.run;
  out["cause"] = or_null(std::string(to_string(finding.cause)));
  out["ranks"] = finding.ranks;
  out["step"] = finding.step ? Json(*finding.step) : Json();
  out["phase"] = finding.phase ? Json(to_string(*finding.phase)) : Json();
  out["name"] = or_null(finding.name);
  out["summary"] = or_null(finding.summary);
  out["model"] = or_null(finding.model);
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
  // A list, because labels may repeat.
  out["details"] = Json::array();
  for (const Detail& detail : finding.details) {
    out["details"].push_back(Json::object({{"label", detail.label}, {"text", detail.text}}));
  }
  return out;
}

Json to_json_value(const std::vector<Finding>& findings) {
  Json out = Json::array();
  for (const Finding& finding : findings) {
    out.push_back(to_json_value(finding));
  }
  return out;
}

Json to_json_value(const LinkTable& table) {
  const auto measured = [](double figure) { return figure > 0 ? Json(figure) : Json(); };
  Json out{
      {"backend", table.backend}, {"ranks", Json::array()}, {"links", Json::array()}, {"operations", Json::array()}};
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
  return out;
}

}  // namespace

std::string render_json(const Report& report) {
  Json findings = to_json_value(report.findings);
  Json out;
  out["schema"] = kSchema;
  out["verdict"] = to_string(report.verdict);
  out["reason"] = or_null(report.reason);
  out["compared"] = report.compared;
  out["not_compared"] = report.not_compared;
  out["sensitivity"] = or_null(report.sensitivity);
  out["first"] = findings.empty() ? Json() : findings.front();
  out["findings"] = std::move(findings);
  out["warnings"] = to_json_value(report.warnings);
  out["unchecked"] = Json::array();
  for (const Unchecked& item : report.unchecked) {
    out["unchecked"].push_back(Json::object({{"name", item.name}, {"why", item.why}}));
  }
  out["basis"] = report.basis ? Json(report.basis == Basis::kRepeat ? "repeat" : "reference") : Json();
  out["subject"] = or_null(report.subject);
  out["consequences"] = report.consequences;
  out["neutralised"] = report.neutralised;
  out["notes"] = report.notes;
  out["command"] = report.command;
  out["out"] = or_null(report.out);
  out["peak_memory"] = report.peak_memory;
  if (report.link_table) {
    out["matrix"] = to_json_value(*report.link_table);
  }
  // The output is ASCII only, so that it reads the same in any locale and cannot send control sequences to a terminal.
  return out.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

}  // namespace rankwise::report
