#include "run/triage.hpp"

#include <unistd.h>

#include "run/evidence_folder.hpp"
#include "run/evidence_report.hpp"
#include "tensor/error.hpp"

namespace rankwise {

Report triage(const TriageOptions& options) {
  for (const std::filesystem::path& path : options.paths) {
    if (::access(path.c_str(), R_OK) != 0) {
      throw_errno("cannot read " + path.string());
    }
    if (!is_evidence_folder(path)) {
      throw Error(path.string() + " is not a folder that rankwise record --watch or rankwise run --out has kept");
    }
  }
  return report_on_evidence(options);
}

}  // namespace rankwise
