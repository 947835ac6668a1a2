// A GPT-2 in the files of Hugging Face: its sizes, its weights and its tokenizer.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "model.hpp"

namespace gpt2 {

/// `name` is a folder, or a model on the hub, which Python's huggingface_hub then fetches into its cache.
std::filesystem::path find_model(const std::string& name);

Config read_config(const std::filesystem::path& folder);

/// Under the names and in the layout of Gpt2.
rankwise::Weights read_weights(const std::filesystem::path& folder);

std::vector<int64_t> tokenize(const std::string& text, const std::filesystem::path& folder);

std::string read_file(const std::filesystem::path& file);

}  // namespace gpt2
