#pragma once

#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

#include "process/sandbox/private_view.hpp"
#include "process/sandbox/sandbox.hpp"

namespace rankwise::process {

/// A temporary folder whose name has the characters that mount options and mountinfo treat specially.
struct ScratchFolder {
  ScratchFolder() = default;
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() { remove_tree(path); }

  std::filesystem::path path = std::filesystem::canonical(make_unique_directory("/tmp/rankwise a,b:c-"));
};

inline std::string text_of(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

inline bool put_text(const std::filesystem::path& path, const std::string& text) {
  return static_cast<bool>(std::ofstream(path) << text << std::flush);
}

}  // namespace rankwise::process
