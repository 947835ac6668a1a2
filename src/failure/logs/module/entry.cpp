#include "triage/module/entry.hpp"

#include "triage/log_reader.hpp"
#include "triage/log_triage.hpp"

void rankwise_triage_logs(const std::vector<std::filesystem::path>& paths, rankwise::Report& report) {
  rankwise::LogTriage triage;
  const rankwise::ReadingNotes notes = rankwise::read_logs(paths, triage);
  report = triage.report();
  report.notes.insert(report.notes.end(), notes.begin(), notes.end());
}
