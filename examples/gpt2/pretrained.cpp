#include "pretrained.hpp"

#include <re2/re2.h>

#include <cstdio>
#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

namespace gpt2 {
namespace {

/// The vocabulary spells each byte as one printable character: itself if it is one, or else the next from U+0100 on.
std::vector<std::string> spelling_of_bytes() {
  std::vector<std::string> spellings;
  for (int byte = 0, spare = 256; byte < 256; ++byte) {
    const int code = (byte > 32 && byte < 127) || (byte > 160 && byte != 173) ? byte : spare++;
    spellings.push_back(code < 128
                            ? std::string(1, static_cast<char>(code))
                            : std::string{static_cast<char>(0xC0 | code >> 6), static_cast<char>(0x80 | (code & 63))});
  }
  return spellings;
}

std::vector<std::string> split_words(const std::string& text) {
  const std::string space = R"(\s\v\x{85}\p{Z})";
  const RE2 word(R"(('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^)" + space + R"(\p{L}\p{N}]+))");
  const RE2 spaces("([" + space + "]*)([" + space + "])");
  std::vector<std::string> words;
  for (re2::StringPiece rest(text); !rest.empty();) {
    std::string found;
    std::string last;
    if (!RE2::Consume(&rest, word, &found)) {
      TORCH_CHECK_VALUE(RE2::Consume(&rest, spaces, &found, &last), "the text is not UTF-8 at byte ",
                        text.size() - rest.size());
      // The last of several spaces belongs to the word that follows.
      if (found.empty() || rest.empty()) {
        found += last;
      } else {
        rest = re2::StringPiece(rest.data() - last.size(), rest.size() + last.size());
      }
    }
    words.push_back(found);
  }
  return words;
}

}  // namespace

std::string read_file(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  TORCH_CHECK_VALUE(stream && !std::filesystem::is_directory(file), "cannot read ", file.string());
  return {std::istreambuf_iterator<char>(stream), {}};
}

std::filesystem::path find_model(const std::string& name) {
  if (std::filesystem::is_directory(name)) {
    return name;
  }
  // Both go through the environment, so that the shell never reads them as code.
  ::setenv("GPT2_PYTHON", RANKWISE_PYTHON, 0);
  ::setenv("GPT2_MODEL", name.c_str(), 1);
  // NOLINTNEXTLINE(bugprone-command-processor): the command is a constant.
  FILE* python = ::popen(R"sh("$GPT2_PYTHON" -c 'import os, huggingface_hub as hub
print(hub.snapshot_download(os.environ["GPT2_MODEL"], allow_patterns=["*.json", "merges.txt", "model.safetensors"]), end="")')sh",
                         "r");
  TORCH_CHECK(python != nullptr, "cannot start Python to download ", name);
  std::string folder(4096, '\0');
  folder.resize(std::fread(folder.data(), 1, folder.size(), python));
  TORCH_CHECK(::pclose(python) == 0, "cannot download ", name, "; give --model a folder, or use --tiny");
  return folder;
}

Config read_config(const std::filesystem::path& folder) {
  const auto config = nlohmann::json::parse(read_file(folder / "config.json"));
  TORCH_CHECK_VALUE(config.value("model_type", "") == "gpt2", folder.string(), " holds no GPT-2");
  return {config.at("vocab_size"), config.at("n_positions"), config.at("n_embd"), config.at("n_head"),
          config.at("n_layer")};
}

rankwise::Weights read_weights(const std::filesystem::path& folder) {
  rankwise::Weights weights;
  for (const auto& [stored, tensor] : rankwise::read_safetensors(folder / "model.safetensors")) {
    const std::string name = stored.starts_with("transformer.") ? stored.substr(stored.find('.') + 1) : stored;
    // Its layers are Conv1D, whose weight is the transpose of a Linear's.
    weights[name] = name.starts_with("h.") && tensor.dim() == 2 ? tensor.t() : tensor;
  }
  return weights;
}

std::vector<int64_t> tokenize(const std::string& text, const std::filesystem::path& folder) {
  const auto vocabulary = nlohmann::json::parse(read_file(folder / "vocab.json"));
  std::unordered_map<std::string, size_t> merges;
  std::istringstream lines(read_file(folder / "merges.txt"));
  for (std::string line; std::getline(lines, line);) {
    merges.emplace(line, merges.size());
  }
  const std::vector<std::string> spellings = spelling_of_bytes();

  std::vector<int64_t> tokens;
  for (const std::string& word : split_words(text)) {
    std::vector<std::string> parts;
    for (const unsigned char byte : word) {
      parts.push_back(spellings[byte]);
    }
    // Joins the neighbours whose merge comes first in the list, for as long as any is in it.
    while (true) {
      std::pair<size_t, size_t> best{SIZE_MAX, 0};
      for (size_t i = 0; i + 1 < parts.size(); ++i) {
        if (const auto merge = merges.find(parts[i] + " " + parts[i + 1]); merge != merges.end()) {
          best = std::min(best, {merge->second, i});
        }
      }
      if (best.first == SIZE_MAX) {
        break;
      }
      parts[best.second] += parts[best.second + 1];
      parts.erase(parts.begin() + static_cast<std::ptrdiff_t>(best.second) + 1);
    }
    for (const std::string& part : parts) {
      tokens.push_back(vocabulary.at(part));
    }
  }
  return tokens;
}

}  // namespace gpt2
