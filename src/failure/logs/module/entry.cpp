#include "failure/logs/module/entry.hpp"

#include "failure/logs/log_triage.hpp"

void rankwise_triage_logs(const std::vector<std::filesystem::path>& paths, rankwise::report::Report& report) {
  rankwise::failure::LogTriage triage;
  const rankwise::failure::InputNotes notes = rankwise::failure::read_logs(paths, triage);
  report = triage.report();
  report.notes.insert(report.notes.end(), notes.begin(), notes.end());
}
