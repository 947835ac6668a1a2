#pragma once

#include <string_view>

#include "tensor/io/stored.hpp"

namespace rankwise::tensor {

/// Reads the header only. Throws an Error that leaves the file's name to the caller.
StoredTensors index_safetensors(const SharedContainer& file);

/// Whether JSON text has more than `levels` levels. The parser allocates for each, so a text of nothing but brackets
/// would take it gigabytes to reject.
bool nests_deeper(std::string_view text, int levels);

}  // namespace rankwise::tensor
