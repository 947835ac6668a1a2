#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "tensor/io/input_file.hpp"

// Detection of a tensor file's format.
namespace rankwise::tensor {

enum class FileFormat : std::uint8_t { kSafetensors, kNpy, kNpz, kTorch, kShardIndex };

/// The format in words, such as "a NumPy .npy file".
const char* describe_format(FileFormat format);

/// Detects the format from the content. Throws an Error that names the file if the format is unknown, or contradicts
/// the file's extension.
FileFormat identify_format(const SharedFile& file);

/// The file to open for the checkpoint in `folder`: `.metadata`, an index of shards, or the only tensor file.
std::optional<std::filesystem::path> main_file(const std::filesystem::path& folder);

}  // namespace rankwise::tensor
