#include "check/settings.hpp"

#include <unistd.h>

#include <cstdlib>
#include <nlohmann/json.hpp>
#include <sstream>

#include "tensor/error.hpp"

namespace rankwise {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

json path_or_null(const fs::path& path) { return path.empty() ? json() : json(path.string()); }

bool is_on_path(const std::string& name) {
  const char* path = std::getenv("PATH");
  std::istringstream folders(path == nullptr ? "" : path);
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (::access((fs::path(folder) / name).c_str(), X_OK) == 0) {
      return true;
    }
  }
  return false;
}

}  // namespace

std::string to_text(const RecordSettings& settings) {
  return json{{"out", settings.out.string()},
              {"steps", settings.steps},
              {"noise_seed", settings.noise_seed},
              {"noise_units", settings.noise_units},
              {"baseline", path_or_null(settings.baseline)},
              {"neighbours", settings.neighbours},
              {"include", settings.include},
              {"exclude", settings.exclude},
              {"threads", settings.threads},
              {"keep_dropout", settings.keep_dropout},
              {"same_seed", settings.same_seed},
              {"synchronous", settings.synchronous},
              {"loss_scale", settings.loss_scale},
              {"spawns", settings.spawns},
              {"replay_file", path_or_null(settings.replay_file)},
              {"journal", path_or_null(settings.journal)}}
      .dump();
}

std::vector<std::string> python_command(const fs::path& python, const std::string& mode,
                                        const std::vector<std::string>& program) {
  // With -c Python would look for modules in the current folder, where a script does not.
  std::vector<std::string> command{
      python.string(), "-c", "import sys; sys.path[0] or sys.path.pop(0); from rankwise._main import main; main()",
      mode};
  command.insert(command.end(), program.begin(), program.end());
  return command;
}

void require_program(const std::vector<std::string>& program) {
  if (program.empty() || program[0].empty()) {
    throw Error("no program was given; name a script, as in: rankwise check -n 4 train.py");
  }
  const std::string& name = program[0];
  if (name == "-m") {
    if (program.size() < 2) {
      throw Error("-m needs the name of a module");
    }
    return;
  }
  const bool is_script = name.ends_with(".py");
  if (!is_script && name.find('/') == std::string::npos) {
    if (!is_on_path(name)) {
      throw Error("cannot run " + name + ": it is not on PATH, and its name does not end in .py");
    }
  } else if (::access(name.c_str(), is_script ? R_OK : X_OK) != 0) {
    throw_errno("cannot run " + name);
  } else if (fs::is_directory(name)) {
    throw Error("cannot run " + name + ": it is a folder");
  }
}

}  // namespace rankwise
