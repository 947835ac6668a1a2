#include "base/json_lines.hpp"

#include <fmt/format.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "base/error.hpp"

namespace rankwise::base {

void read_json_lines(const std::filesystem::path& file, const std::function<void(const nlohmann::json&)>& take) {
  std::ifstream stream(file);
  if (!stream) {
    throw_errno("cannot read " + file.string());
  }
  std::string line;
  for (int number = 1; std::getline(stream, line) && !stream.eof(); ++number) {
    try {
      take(nlohmann::json::parse(line));
    } catch (const std::exception& failure) {
      throw Error(fmt::format("{} is damaged at line {}: {}", file.string(), number, failure.what()));
    }
  }
}

}  // namespace rankwise::base
