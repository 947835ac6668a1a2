#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>

// Translates a rank's module names into the reference's. They differ when a pipeline stage renumbers its layers.
namespace rankwise::check {

/// A module or parameter: its model's index in one log, and its dotted name there.
using ModulePath = std::pair<int, std::string>;

/// Whether `module` is `owner` or lies in it. The model's own name is empty.
inline bool is_submodule(const std::string& module, const std::string& owner) {
  return owner.empty() || module == owner || module.starts_with(owner + ".");
}

inline ModulePath parent_of(const ModulePath& path) {
  const size_t dot = path.second.rfind('.');
  return {path.first, dot == std::string::npos ? "" : path.second.substr(0, dot)};
}

inline std::string last_component(const ModulePath& path) { return path.second.substr(path.second.rfind('.') + 1); }

/// One rank's module names in the reference, as far as the matched parameters show them.
class NameMap {
 public:
  /// Takes two names of one parameter, and pairs their modules, then each parent while the last components agree.
  void learn(ModulePath actual, ModulePath reference) {
    bool alike = true;
    while (alike && !actual.second.empty() && !reference.second.empty()) {
      actual = parent_of(actual);
      reference = parent_of(reference);
      modules_.try_emplace(actual, reference);
      alike = last_component(actual) == last_component(reference);
    }
  }

  /// Translates `path` through the nearest enclosing module that has been paired.
  [[nodiscard]] std::optional<ModulePath> translate(const ModulePath& path) const {
    for (ModulePath above = path;; above = parent_of(above)) {
      if (const auto found = modules_.find(above); found != modules_.end()) {
        const auto& [model, prefix] = found->second;
        std::string rest = path.second.substr(above.second.size());
        rest.erase(0, rest.starts_with('.') ? 1 : 0);
        return ModulePath{model, prefix + (prefix.empty() || rest.empty() ? "" : ".") + rest};
      }
      if (above.second.empty()) {
        return std::nullopt;
      }
    }
  }

 private:
  std::map<ModulePath, ModulePath> modules_;
};

}  // namespace rankwise::check
