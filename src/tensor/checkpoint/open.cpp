#include "tensor/checkpoint/open.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "tensor/checkpoint/format.hpp"
#include "tensor/checkpoint/pickles.hpp"
#include "tensor/io/npy.hpp"
#include "tensor/io/safetensors_header.hpp"

namespace rankwise::tensor {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr std::int64_t kLargestIndex = 100'000'000;
constexpr int kDeepestIndex = 16;

/// One file of a checkpoint.
struct Part {
  fs::path file;
  bool pickled = false;
  Entries entries{};
  std::vector<std::string> promised{};  ///< The names that an index says it holds.
};

Part open_part(const SharedContainer& file, FileFormat format) {
  Part part{file->name, format == FileFormat::kTorch};
  StoredTensors tensors;
  try {
    if (format == FileFormat::kSafetensors) {
      tensors = index_safetensors(file);
    } else if (format == FileFormat::kNpy) {
      tensors.emplace("", index_npy(file));
    } else if (format == FileFormat::kNpz) {
      tensors = index_npz(ZipArchive(file));
    } else if (format == FileFormat::kShardIndex) {
      throw base::Error("an index cannot be a shard");
    }
  } catch (const base::Error& error) {
    throw base::Error(fmt::format("cannot read {} as {}: {}", file->name, describe_format(format), error.what()));
  }
  for (auto& [name, tensor] : tensors) {
    part.entries.emplace(name, std::move(tensor));
  }
  return part;
}

std::vector<Part> open_shards(const Container& index) {
  if (index.size > kLargestIndex) {
    throw base::Error(fmt::format("it has {} bytes, and at most {} are read", index.size, kLargestIndex));
  }
  const std::string text = index.text(0, index.size);
  if (nests_deeper(text, kDeepestIndex)) {
    throw base::Error("it is nested too deeply");
  }
  const json top = json::parse(text, nullptr, /*allow_exceptions=*/false);
  const auto map = top.find("weight_map");
  if (map == top.end() || !map->is_object()) {
    throw base::Error("it is not a JSON object with a \"weight_map\"");
  }
  std::map<std::string, std::vector<std::string>> names_by_file;
  for (const auto& [name, file] : map->get_ref<const json::object_t&>()) {
    if (!file.is_string()) {
      throw base::Error(fmt::format("the file of {} is not a string", in_quotes(name)));
    }
    names_by_file[file.get<std::string>()].push_back(name);
  }
  std::vector<Part> parts;
  for (auto& [name, names] : names_by_file) {
    const SharedContainer shard = file_container(path_below(fs::path(index.name).parent_path(), name));
    parts.push_back(open_part(shard, identify_format(shard)));
    parts.back().promised = std::move(names);
  }
  return parts;
}

fs::path file_of_folder(const fs::path& folder) {
  const std::optional<fs::path> file = leading_file(folder);
  if (!file) {
    throw base::Error(
        folder.string() +
        " is not a recorded run or a checkpoint: expected manifest.json, .metadata, one index of shards or "
        "one .safetensors file in it");
  }
  if (const std::string name = file->filename(); name.ends_with(".safetensors") && name.find("-of-") != name.npos) {
    throw base::Error(
        fmt::format("{} holds the shard {} and no index; the checkpoint is incomplete", folder.string(), name));
  }
  return *file;
}

std::vector<Part> open_parts(const fs::path& path) {
  std::error_code ignored;
  const fs::path leader = fs::is_directory(path, ignored) ? file_of_folder(path) : path;
  const SharedContainer file = file_container(leader);
  if (leader.filename() == ".metadata") {
    return {Part{leader, true}};
  }
  std::vector<Part> parts;
  if (const FileFormat format = identify_format(file); format != FileFormat::kShardIndex) {
    parts.push_back(open_part(file, format));
    return parts;
  }
  try {
    return open_shards(*file);
  } catch (const base::Error& error) {
    throw base::Error(fmt::format("cannot use the index {}: {}", file->name, error.what()));
  }
}

Entries join_parts(std::vector<Part>& parts) {
  Entries all;
  for (Part& part : parts) {
    for (const std::string& name : part.promised) {
      if (!part.entries.contains(name)) {
        throw base::Error(
            fmt::format("{} lacks {}, which its index places there", part.file.string(), in_quotes(name)));
      }
    }
    all.merge(part.entries);
    if (!part.entries.empty()) {
      throw base::Error(fmt::format("{} holds {}, and so does another shard", part.file.string(),
                                    in_quotes(part.entries.begin()->first)));
    }
  }
  return all;
}

}  // namespace

std::vector<Entries> open_checkpoints(const std::vector<fs::path>& paths, const std::vector<std::string>& python) {
  std::vector<std::vector<Part>> checkpoints;
  std::vector<fs::path> pickles;
  for (const fs::path& path : paths) {
    for (const Part& part : checkpoints.emplace_back(open_parts(path))) {
      if (part.pickled) {
        pickles.push_back(part.file);
      }
    }
  }
  std::vector<Entries> unpickled = index_pickles(python, pickles);
  auto next = unpickled.begin();
  std::vector<Entries> contents;
  for (std::vector<Part>& parts : checkpoints) {
    for (Part& part : parts) {
      if (part.pickled) {
        part.entries = std::move(*next++);
      }
    }
    contents.push_back(join_parts(parts));
  }
  return contents;
}

}  // namespace rankwise::tensor
