#include "process/program.hpp"

#include <unistd.h>

#include <sstream>

#include "base/error.hpp"
#include "base/host.hpp"

namespace rankwise::process {
namespace {

namespace fs = std::filesystem;

bool is_on_path(const std::string& name) {
  std::istringstream folders(base::variable("PATH"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (::access((fs::path(folder) / name).c_str(), X_OK) == 0) {
      return true;
    }
  }
  return false;
}

}  // namespace

void require_program(const std::vector<std::string>& program) {
  if (program.empty() || program[0].empty()) {
    throw base::Error("no program was given; name a script, as in: rankwise check -n 4 train.py");
  }
  const std::string& name = program[0];
  if (name == "-m") {
    if (program.size() < 2) {
      throw base::Error("-m needs the name of a module");
    }
    return;
  }
  const bool is_script = name.ends_with(".py");
  if (!is_script && name.find('/') == std::string::npos) {
    if (!is_on_path(name)) {
      throw base::Error("cannot run " + name + ": it is not on PATH, and its name does not end in .py");
    }
  } else if (::access(name.c_str(), is_script ? R_OK : X_OK) != 0) {
    base::throw_errno("cannot run " + name);
  } else if (fs::is_directory(name)) {
    throw base::Error("cannot run " + name + ": it is a folder");
  }
}

bool is_python(const std::vector<std::string>& program) {
  return !program.empty() && (program[0] == "-m" || program[0].ends_with(".py"));
}

std::vector<std::string> python_command(const fs::path& python, const std::string& mode,
                                        const std::vector<std::string>& program) {
  // With -c Python would look for modules in the current folder, where a script does not.
  std::vector<std::string> command{
      python.string(), "-c",
      "import sys; sys.path[0] or sys.path.pop(0); from rankwise._launch.main import main; main()", mode};
  command.insert(command.end(), program.begin(), program.end());
  return command;
}

std::string python_path_with(const fs::path& folder) {
  const std::string others = base::variable("PYTHONPATH");
  return folder.string() + (others.empty() ? "" : ":" + others);
}

}  // namespace rankwise::process
