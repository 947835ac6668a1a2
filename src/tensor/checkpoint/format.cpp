#include "tensor/checkpoint/format.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <string_view>
#include <vector>

#include "tensor/io/zip_archive.hpp"

namespace rankwise::tensor {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kSniffed = 64;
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

FileFormat format_of_zip(const SharedContainer& file) {
  try {
    const ZipArchive archive(file);
    const auto is_pickle = [](const ZipArchive::Member& member) { return member.name.ends_with("/data.pkl"); };
    return std::any_of(archive.members().begin(), archive.members().end(), is_pickle) ? FileFormat::kTorch
                                                                                      : FileFormat::kNpz;
  } catch (const base::Error& error) {
    throw base::Error(fmt::format("{} is not a valid zip file: {}", file->name, error.what()));
  }
}

std::optional<FileFormat> format_by_content(const SharedContainer& file, std::string_view start) {
  // This comes first, because a header's length may begin with any bytes.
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

FileFormat identify_format(const SharedContainer& file) {
  const std::string start = file->text(0, kSniffed);
  const std::optional<FileFormat> named = format_by_name(file->name);
  if (const std::optional<FileFormat> found = format_by_content(file, start)) {
    if (named && named != found) {
      throw base::Error(fmt::format("{} is mislabelled: it is named as {}, but looks like {}", file->name,
                                    describe_format(*named), describe_format(*found)));
    }
    return *found;
  }
  if (start.starts_with("version ") && start.find("git-lfs") != std::string::npos) {
    throw base::Error(file->name + " is a Git LFS pointer; fetch its content with git lfs pull");
  }
  if (named == FileFormat::kSafetensors || named == FileFormat::kNpy) {
    return *named;  // Their readers say what is wrong.
  }
  throw base::Error(
      fmt::format("{} is {}; expected a safetensors, .npy, .npz or torch.save file, or an index of shards", file->name,
                  start.empty()               ? "empty"
                  : start.starts_with('\x80') ? "a plain pickle, which is never loaded"
                                              : "truncated or in an unknown format"));
}

std::optional<fs::path> leading_file(const fs::path& folder) {
  std::error_code failure;
  if (fs::exists(folder / ".metadata", failure)) {
    return folder / ".metadata";
  }
  std::vector<fs::path> files;
  for (const auto& entry : fs::directory_iterator(folder, failure)) {
    files.push_back(entry.path());
  }
  // In the order that transformers prefers, with files such as optimizer.safetensors beside the model left alone.
  for (const std::string_view ending :
       {"/model.safetensors", "/model.safetensors.index.json", ".safetensors.index.json", ".safetensors",
        ".bin.index.json", "/pytorch_model.bin"}) {
    const auto fits = [&](const fs::path& file) { return file.string().ends_with(ending); };
    if (std::count_if(files.begin(), files.end(), fits) == 1) {
      return *std::find_if(files.begin(), files.end(), fits);
    }
  }
  return std::nullopt;
}

}  // namespace rankwise::tensor
