#include "tensor/io/untrusted_input.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace rankwise::tensor {

namespace fs = std::filesystem;

fs::path path_below(const fs::path& folder, const std::string& name) {
  const fs::path relative(name);
  if (name.empty() || name.find('\0') != std::string::npos || relative.is_absolute() ||
      std::any_of(relative.begin(), relative.end(), [](const fs::path& part) { return part == ".."; })) {
    throw base::Error(fmt::format("it names the file {}, which is not inside its folder", in_quotes(name)));
  }
  return folder / relative;
}

std::string in_quotes(std::string_view name) {
  using nlohmann::json;
  return json(std::string(name.substr(0, 200))).dump(-1, ' ', true, json::error_handler_t::replace);
}

bool nests_deeper(std::string_view text, int levels) {
  std::int64_t depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size() && depth <= levels; ++i) {
    const char c = text[i];
    if (c == '"') {
      quoted = !quoted;
    } else if (quoted) {
      i += c == '\\' ? 1 : 0;
    } else if (c == '{' || c == '[') {
      ++depth;
    } else if (c == '}' || c == ']') {
      --depth;
    }
  }
  return depth > levels;
}

}  // namespace rankwise::tensor
