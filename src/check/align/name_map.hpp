#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>

namespace rankwise::check {

/// A module or parameter: its model's index in one log, and its dotted name there.
using Path = std::pair<int, std::string>;

inline Path parent_of(const Path& path) {
  const size_t dot = path.second.rfind('.');
  return {path.first, dot == std::string::npos ? "" : path.second.substr(0, dot)};
}

inline std::string last_word(const Path& path) { return path.second.substr(path.second.rfind('.') + 1); }

/// What one rank's modules are called in the reference, as far as their parameters tell.
class Renames {
 public:
  /// Two names of one parameter. Their modules are the same, and so are the parents while the names end alike.
  void learn(Path actual, Path expected) {
    bool alike = true;
    while (alike && !actual.second.empty() && !expected.second.empty()) {
      actual = parent_of(actual);
      expected = parent_of(expected);
      modules_.try_emplace(actual, expected);
      alike = last_word(actual) == last_word(expected);
    }
  }

  /// By the nearest enclosing module whose name is known.
  [[nodiscard]] std::optional<Path> translate(const Path& path) const {
    for (Path above = path;; above = parent_of(above)) {
      if (const auto found = modules_.find(above); found != modules_.end()) {
        const auto& [model, prefix] = found->second;
        std::string rest = path.second.substr(above.second.size());
        rest.erase(0, rest.starts_with('.') ? 1 : 0);
        return Path{model, prefix + (prefix.empty() || rest.empty() ? "" : ".") + rest};
      }
      if (above.second.empty()) {
        return std::nullopt;
      }
    }
  }

 private:
  std::map<Path, Path> modules_;
};

}  // namespace rankwise::check
