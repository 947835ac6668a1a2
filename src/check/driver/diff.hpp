#pragma once

#include <filesystem>
#include <vector>

#include "report/report.hpp"
#include "tensor/checkpoint/comparison.hpp"

// `rankwise diff`: compares two recorded runs, or two tensor files or checkpoints.
namespace rankwise::check {

struct DiffOptions {
  std::filesystem::path expected;
  std::filesystem::path actual;
  std::vector<std::filesystem::path> noise;  ///< Recordings of the expected run with --noise.
  tensor::ToleranceOptions tolerances;
};

/// `python` opens files that hold pickles. Throws Error for input that cannot be read, or options that do not suit it.
report::Report diff(const DiffOptions& options, const std::filesystem::path& python);

}  // namespace rankwise::check
