#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "tensor/io/container.hpp"

namespace rankwise::tensor {

enum class FileFormat : std::uint8_t { kSafetensors, kNpy, kNpz, kTorch, kShardIndex };

/// "a NumPy .npy file".
const char* describe_format(FileFormat format);

/// Judges by content. Throws an Error that names the file if that is unknown, or contradicts the file's extension.
FileFormat identify_format(const SharedContainer& file);

/// The file that stands for the checkpoint in `folder`: `.metadata`, an index of shards, or the only tensor file.
std::optional<std::filesystem::path> leading_file(const std::filesystem::path& folder);

}  // namespace rankwise::tensor
