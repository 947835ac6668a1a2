#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <string>

#include "failure/logs/log_triage.hpp"

namespace rankwise::failure {

inline report::Report triaged(const std::string& log) {
  LogTriage triage;
  read_log_bytes(log, "job.log", triage);
  return triage.report();
}

/// "ok", or "signal [1, 2]".
inline std::string outcome_of(const report::Report& report) {
  return report.findings.empty()
             ? report::to_string(report.verdict)
             : fmt::format("{} {}", report::to_string(report.findings[0].cause), report.findings[0].ranks);
}

/// A traceback from the outermost frame, with `prefix` on each line.
inline std::string raised(const std::string& prefix, const std::string& exception) {
  return fmt::format(
      "{0}Traceback (most recent call last):\n{0}  File \"train.py\", line 9, in <module>\n{0}    main()\n{0}{1}\n",
      prefix, exception);
}

inline std::string raised(int rank, const std::string& exception) {
  return raised(fmt::format("[rank{}]: ", rank), exception);
}

inline const std::string kLost = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [::1]:80";
inline const std::string kWaited = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 900ms";

}  // namespace rankwise::failure
