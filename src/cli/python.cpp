#include "cli/python.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>
#include <string>

#include "base/error.hpp"
#include "base/host.hpp"
#include "process/child.hpp"
#include "process/package_file.hpp"
#include "process/program.hpp"

namespace rankwise::cli {

namespace fs = std::filesystem;

fs::path find_python() {
  const fs::path bin = fs::read_symlink("/proc/self/exe").parent_path();
  if (const fs::path packages = bin.parent_path() / process::kOwnPackages; fs::exists(packages)) {
    ::setenv("PYTHONPATH", process::python_path_with(packages).c_str(), 1);
    return RANKWISE_BUILD_PYTHON;
  }
  // The installed command lies beside its environment's Python, except in a user or system prefix.
  std::vector<fs::path> candidates{bin / RANKWISE_PYTHON_NAME, RANKWISE_BUILD_PYTHON};
  std::error_code ignored;
  if (fs::equivalent(bin / "python", candidates.front(), ignored) || fs::exists(bin.parent_path() / "pyvenv.cfg")) {
    return bin / "python";
  }
  std::istringstream folders(base::variable("PATH"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    candidates.push_back(fs::absolute(fs::path(folder) / RANKWISE_PYTHON_NAME));
  }
  const auto found = std::ranges::find_if(
      candidates, [](const fs::path& candidate) { return ::access(candidate.c_str(), X_OK) == 0; });
  return found == candidates.end() ? candidates.front() : *found;
}

void require_own_torch(const fs::path& python) {
  // Output before the marker comes from the user's start-up files, and is ignored.
  constexpr std::string_view kMarker = "rankwise cannot load: ";
  const std::string output =
      process::output_of(process::python_command(python, "torch-mismatch", {std::string(kMarker)}));
  if (const std::size_t at = output.find(kMarker); at != std::string::npos) {
    throw base::Error(output.substr(at + kMarker.size()));
  }
}

}  // namespace rankwise::cli
