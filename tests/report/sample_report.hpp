#pragma once

#include "report/report.hpp"

namespace rankwise::report {

/// A report of a weight whose right half was delivered wrong.
inline Report sample_mismatch() {
  const Finding finding{
      .cause = Cause::kTransport,
      .ranks = {2, 3},
      .step = 0,
      .phase = Phase::kInit,
      .name = "proj.weight",
      .shape = {{10, 16}},
      .summary = "scatter #1 delivered other bytes than rank 0 sent",
      .error = 0.71,
      .noise = 1.2e-7,
      .details = {{"where", "columns 8-15 (80 of 160 elements)"}, {"called at", "train.py:41 in shard_weight"}},
      .map = ErrorMap{10, 16, 2, 2, {0, 1.5, -1, 0.002}, {{{0, 1}, 0, 10, 0, 8}, {{2, 3}, 0, 10, 8, 16}}}};
  return {.verdict = Verdict::kMismatch,
          .subject = "4 ranks against 1 rank",
          .compared = 412,
          .not_compared = 3,
          .consequences = 57,
          .sensitivity = 2.4e-6,
          .findings = {finding},
          .neutralised = {"dropout"},
          .notes = {"one thread in every run"},
          .command = {"rankwise", "check", "-n", "4", "train.py"},
          .out = "runs/a",
          .tensors = {{0, Phase::kInit, "proj.weight", {10, 16}, 0.71, 1.2e-7, 1e-6, true},
                      {0, Phase::kBackward, "proj.bias", {10}, 2e-8, 1e-7, 1e-6, false}}};
}

/// The sample mismatch, with `text` in every field that a user's program can reach.
inline Report sample_filled_with(const std::string& text) {
  Report report = sample_mismatch();
  Finding& finding = report.findings.front();
  finding.name = finding.model = finding.summary = text;
  finding.details = {{text, text}};
  report.findings.push_back(finding);
  report.subject = report.reason = report.out = report.tensors.front().name = text;
  report.neutralised = report.notes = report.command = {text};
  return report;
}

}  // namespace rankwise::report
