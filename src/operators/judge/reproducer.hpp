#pragma once

#include <filesystem>

#include "operators/judge/trial.hpp"

namespace rankwise::operators {

/// An argument that holds no tensor, as Python source.
std::string python_value(const c10::Argument& declared, const c10::IValue& value);

/// Creates `folder` with reproduce.py and inputs.safetensors. The script runs `call` up to `runs` times, and fails at
/// the fault that `evidence` shows. `summary` may be any text. Throws Error.
void write_reproducer(const std::filesystem::path& folder, const Call& call, const Evidence& evidence, int runs,
                      const std::string& summary);

}  // namespace rankwise::operators
