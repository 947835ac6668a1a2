#pragma once

#include <filesystem>
#include <vector>

#include "check/trace/reader.hpp"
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

/// Throws Error unless `noise`, from `folder`, is a noise run of the recording in `expected`.
void require_noise_of(const std::filesystem::path& folder, const std::vector<Run>& noise,
                      const std::filesystem::path& expected, const std::vector<Run>& reference);
/// Which log the recording in `folder` lacks in whole or in part, or "".
std::string why_incomplete(const std::filesystem::path& folder, const std::vector<Run>& runs);

/// `python` opens files that hold pickles. Throws Error for input that cannot be read, or options that do not suit it.
report::Report diff(const DiffOptions& options, const std::filesystem::path& python);

}  // namespace rankwise::check
