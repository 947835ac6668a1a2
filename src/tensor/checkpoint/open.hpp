#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "tensor/checkpoint/contents.hpp"

namespace rankwise::tensor {

/// Reads the headers of tensor files and checkpoints, and throws an Error that names the file if one is not valid.
/// `python` is as in index_pickles. It is started only for files that need it, and after all others have been accepted.
std::vector<Entries> open_checkpoints(const std::vector<std::filesystem::path>& paths,
                                      const std::vector<std::string>& python);

}  // namespace rankwise::tensor
