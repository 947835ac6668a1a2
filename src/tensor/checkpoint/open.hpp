#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "tensor/checkpoint/contents.hpp"

namespace rankwise::tensor {

/// Reads the headers of tensor files and checkpoints, and throws an Error that names the file if one is invalid.
/// `python` is the command that index_pickles runs. It is started only if a file holds a pickle, and only after all
/// other files have been accepted.
std::vector<Entries> open_checkpoints(const std::vector<std::filesystem::path>& paths,
                                      const std::vector<std::string>& python);

}  // namespace rankwise::tensor
