#pragma once

#include <filesystem>
#include <vector>

#include "checkpoint/comparison.hpp"
#include "report/report.hpp"

namespace rankwise {

struct DiffOptions {
  std::filesystem::path expected;
  std::filesystem::path actual;
  std::vector<std::filesystem::path> noise;  ///< Recordings of the expected run with --noise.
  Strictness strictness;
};

/// Compares two recorded runs, or two tensor files or checkpoints. `python` opens those that hold pickles. Throws Error
/// for input that cannot be read, and for options that do not suit it.
Report diff(const DiffOptions& options, const std::filesystem::path& python);

}  // namespace rankwise
