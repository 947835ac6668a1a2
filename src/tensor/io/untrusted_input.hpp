#pragma once

#include <filesystem>
#include <string>
#include <string_view>

// Checks on names and JSON that were read from a file, which may be damaged or hostile.
namespace rankwise::tensor {

/// `name` as a path below `folder`. Throws Error if `name` is absolute or holds "..". Symbolic links are allowed,
/// because a Hugging Face cache consists of them.
std::filesystem::path path_below(const std::filesystem::path& folder, const std::string& name);

/// `name` for an error message: shortened, quoted and with control characters escaped.
std::string in_quotes(std::string_view name);

/// Whether JSON text nests more than `levels` deep. Ask before parsing: the parser allocates for each level, so it
/// would take gigabytes to reject a text of nothing but brackets.
bool nests_deeper(std::string_view text, int levels);

}  // namespace rankwise::tensor
