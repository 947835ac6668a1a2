#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "report/report.hpp"

// The command `rankwise links`, which tests a backend and the links between ranks with known data.
namespace rankwise::failure {

struct LinksOptions {
  int ranks = 0;  ///< 0 makes this process one rank of another launcher's job.
  std::string backend{};
  std::string device{};  ///< A device type, such as "cuda". If it or the backend is empty, the other decides it.
  std::vector<std::string> imports{};
  double hang_seconds = 60;  ///< 0 waits for ever.
};

/// Tests a backend and its links. Under another launcher, a rank other than 0 has a report only if it failed itself.
///
/// Throws Error for a backend, device or module that is not there.
std::optional<report::Report> test_links(const LinksOptions& options, const std::filesystem::path& python);

}  // namespace rankwise::failure
