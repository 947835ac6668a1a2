#include "tensor/checkpoint/format.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <string_view>
#include <vector>

#include "tensor/io/untrusted_input.hpp"
#include "tensor/io/zip_archive.hpp"

namespace rankwise::tensor {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kSniffedBytes = 64;
constexpr std::string_view kLegacyMagic = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

std::optional<FileFormat> format_by_name(const fs::path& path) {
  const std::map<std::string, FileFormat> formats{{".safetensors", FileFormat::kSafetensors},
                                                  {".npy", FileFormat::kNpy},
                                                  {".npz", FileFormat::kNpz},
                                                  {".pt", FileFormat::kTorch},
                                                  {".pth", FileFormat::kTorch}};
  const auto found = formats.find(path.extension().string());
  return found == formats.end() ? std::nullopt : std::optional(found->second);
}

FileFormat format_of_zip(const SharedFile& file) {
  try {
    const ZipArchive archive(file);
    const auto is_pickle = [](const ZipArchive::Member& member) { return member.name.ends_with("/data.pkl"); };
    return std::ranges::any_of(archive.members(), is_pickle) ? FileFormat::kTorch : FileFormat::kNpz;
  } catch (const base::Error& error) {
    throw base::Error(fmt::format("{} is not a valid zip file: {}", file->name, error.what()));
  }
}

std::optional<FileFormat> format_by_content(const SharedFile& file, std::string_view start) {
  // Safetensors is tested first: it begins with a length, whose bytes may look like another format's magic number.
  if (start.size() > 8 && start.substr(4, 5) == std::string_view("\0\0\0\0{", 5)) {
    return FileFormat::kSafetensors;
  }
  if (start.starts_with("\x93NUMPY")) {
    return FileFormat::kNpy;
  }
  if (start.starts_with("PK\3\4") || start.starts_with("PK\5\6")) {
    return format_of_zip(file);
  }
  if (start.starts_with('\x80') && start.find(kLegacyMagic) != std::string_view::npos) {
    return FileFormat::kTorch;
  }
  const size_t first = start.find_first_not_of(" \t\r\n");
  if (first != std::string_view::npos && start[first] == '{' && start.find('\0') == std::string_view::npos) {
    return FileFormat::kShardIndex;
  }
  return std::nullopt;
}

}  // namespace

const char* describe_format(FileFormat format) {
  constexpr std::array kNames{"a safetensors file", "a NumPy .npy file", "a NumPy .npz file", "a torch.save file",
                              "a JSON index of shards"};
  return kNames.at(static_cast<size_t>(format));
}

FileFormat identify_format(const SharedFile& file) {
  const std::string start = file->read_string(0, kSniffedBytes);
  const std::optional<FileFormat> named = format_by_name(file->name);
  if (const std::optional<FileFormat> found = format_by_content(file, start)) {
    if (named && named != found) {
      throw base::Error(fmt::format("{} is mislabelled: it is named as {}, but looks like {}", file->name,
                                    describe_format(*named), describe_format(*found)));
    }
    return *found;
  }
  reject_if(start.starts_with("version ") && start.find("git-lfs") != std::string::npos,
            "{} is a Git LFS pointer; fetch its content with git lfs pull", file->name);
  if (named == FileFormat::kSafetensors || named == FileFormat::kNpy) {
    return *named;  // The format's reader gives a more precise error.
  }
  throw base::Error(
      fmt::format("{} is {}; expected a safetensors, .npy, .npz or torch.save file, or an index of shards", file->name,
                  start.empty()               ? "empty"
                  : start.starts_with('\x80') ? "a plain pickle, which is never loaded"
                                              : "truncated or in an unknown format"));
}

std::optional<fs::path> main_file(const fs::path& folder) {
  std::error_code ignored;
  if (fs::exists(folder / ".metadata", ignored)) {
    return folder / ".metadata";
  }
  const std::vector<fs::path> files(fs::directory_iterator(folder, ignored), fs::directory_iterator{});
  // The order is the one that transformers prefers, so that optimizer.safetensors beside a model is ignored.
  for (const std::string_view suffix :
       {"/model.safetensors", "/model.safetensors.index.json", ".safetensors.index.json", ".safetensors",
        ".bin.index.json", "/pytorch_model.bin"}) {
    const auto matches = [&](const fs::path& file) { return file.string().ends_with(suffix); };
    if (std::ranges::count_if(files, matches) == 1) {
      return *std::ranges::find_if(files, matches);
    }
  }
  return std::nullopt;
}

}  // namespace rankwise::tensor
