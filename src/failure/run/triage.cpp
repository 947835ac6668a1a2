#include "failure/run/triage.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.hpp"
#include "failure/evidence/evidence_folder.hpp"
#include "failure/logs/module/entry.hpp"
#include "failure/run/evidence_report.hpp"
#include "process/package_file.hpp"

namespace rankwise::failure {
namespace {

namespace fs = std::filesystem;

report::Report report_on_logs(const std::vector<fs::path>& paths) {
  // The module is never unloaded, because an exception that it throws needs its code.
  void* module = ::dlopen(process::package_file("_triage.so").c_str(), RTLD_LAZY);
  void* entry = module == nullptr ? nullptr : ::dlsym(module, "rankwise_triage_logs");
  if (entry == nullptr) {
    throw base::Error(fmt::format("cannot load the reader of logs: {}; install Rankwise again", ::dlerror()));
  }
  report::Report report;
  reinterpret_cast<decltype(&rankwise_triage_logs)>(entry)(paths, report);
  return report;
}

bool holds_evidence(const fs::path& path) { return path != "-" && is_evidence_folder(path); }

}  // namespace

report::Report triage(const TriageOptions& options) {
  if (options.paths.empty() && ::isatty(STDIN_FILENO) == 1) {
    throw base::Error("name a log or a folder, or pipe a log in; see rankwise triage --help");
  }
  const std::vector<fs::path> paths = options.paths.empty() ? std::vector<fs::path>{"-"} : options.paths;
  for (const fs::path& path : paths) {
    if (path != "-" && ::access(path.c_str(), R_OK) != 0) {
      base::throw_errno("cannot read " + path.string());
    }
  }
  const auto log = std::ranges::find_if_not(paths, holds_evidence);
  if (log == paths.end()) {
    return report_on_evidence(options);
  }
  if (const auto evidence = std::ranges::find_if(paths, holds_evidence); evidence != paths.end()) {
    throw base::Error(
        fmt::format("{} is a folder of rankwise record --watch or run --out, and {} is not; triage them apart",
                    evidence->string(), log->string()));
  }
  if (options.launch != 0) {
    throw base::Error("--launch is for folders of rankwise record --watch or run --out, not for logs");
  }
  return report_on_logs(paths);
}

}  // namespace rankwise::failure
