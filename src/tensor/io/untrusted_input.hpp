#pragma once

#include <fmt/format.h>

#include <filesystem>
#include <string>
#include <string_view>

#include "base/error.hpp"

// Checks on names, numbers and JSON that were read from a file, which may be damaged or hostile.
namespace rankwise::tensor {

/// Throws an Error with the formatted message if `is_invalid`. The arguments are evaluated either way.
template <typename... Args>
void reject_if(bool is_invalid, fmt::format_string<Args...> message, Args&&... args) {
  if (is_invalid) {
    throw base::Error(fmt::format(message, std::forward<Args>(args)...));
  }
}

/// `name` as a path below `folder`. Throws Error if `name` is absolute or holds "..". Symbolic links are allowed,
/// because a Hugging Face cache consists of them.
std::filesystem::path path_below(const std::filesystem::path& folder, const std::string& name);

/// `name` for an error message: shortened, quoted and with control characters escaped.
std::string in_quotes(std::string_view name);

/// Whether JSON text nests more than `levels` deep. Ask before parsing: the parser allocates for each level, so it
/// would take gigabytes to reject a text of nothing but brackets.
bool nests_deeper(std::string_view text, int levels);

}  // namespace rankwise::tensor
