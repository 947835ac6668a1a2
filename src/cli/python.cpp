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
  // An installed script lies beside its environment's Python, except in a user or system prefix.
  std::vector<fs::path> places{bin / RANKWISE_PYTHON_NAME, RANKWISE_BUILD_PYTHON};
  std::error_code absent;
  if (fs::equivalent(bin / "python", places.front(), absent) || fs::exists(bin.parent_path() / "pyvenv.cfg")) {
    return bin / "python";
  }
  std::istringstream folders(base::variable("PATH"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    places.push_back(fs::absolute(fs::path(folder) / RANKWISE_PYTHON_NAME));
  }
  const auto found =
      std::ranges::find_if(places, [](const fs::path& place) { return ::access(place.c_str(), X_OK) == 0; });
  return found == places.end() ? places.front() : *found;
}

void require_own_torch(const fs::path& python) {
  // What precedes the mark was printed by the user's start-up files.
  constexpr std::string_view kMark = "rankwise cannot load: ";
  const std::string said = process::output_of(process::python_command(python, "obstacle", {std::string(kMark)}));
  if (const std::size_t at = said.find(kMark); at != std::string::npos) {
    throw base::Error(said.substr(at + kMark.size()));
  }
}

}  // namespace rankwise::cli
