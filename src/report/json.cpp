#include <cmath>
#include <nlohmann/json.hpp>

#include "report/report.hpp"

namespace rankwise {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kSchema = 1;

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json or_null(const std::optional<double>& number) { return number && std::isfinite(*number) ? Json(*number) : Json(); }

Json describe(const Finding& finding) {
  Json out;
  out["run"] = finding.run;
  out["cause"] = or_null(finding.cause);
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
  // A list, because labels may repeat.
  out["details"] = Json::array();
  for (const Detail& detail : finding.details) {
    out["details"].push_back(Json::object({{"label", detail.label}, {"text", detail.text}}));
  }
  return out;
}

}  // namespace

std::string render_json(const Report& report) {
  Json findings = Json::array();
  for (const Finding& finding : report.findings) {
    findings.push_back(describe(finding));
  }
  Json out;
  out["schema"] = kSchema;
  out["verdict"] = to_string(report.verdict);
  out["reason"] = or_null(report.reason);
  out["compared"] = report.compared;
  out["not_compared"] = report.not_compared;
  out["sensitivity"] = or_null(report.sensitivity);
  out["first"] = findings.empty() ? Json() : findings.front();
  out["findings"] = std::move(findings);
  out["subject"] = or_null(report.subject);
  out["consequences"] = report.consequences;
  out["neutralised"] = report.neutralised;
  out["notes"] = report.notes;
  out["command"] = report.command;
  out["out"] = or_null(report.out);
  // ASCII only, so that it reads the same in any locale and cannot drive a terminal.
  return out.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

}  // namespace rankwise
