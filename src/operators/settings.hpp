#pragma once

#include <filesystem>
#include <string>

namespace rankwise::operators {

/// What is asked of a process whose operators are judged. It receives them as the text of `kSettingsVariable`.
struct Settings {
  std::filesystem::path folder;  ///< For the logs and the reproducers.
  bool judges_every_call = false;
  bool keeps_reproducers = false;
  std::string device;    ///< If set, the device type that stands in for whichever accelerator the program names.
  int steps = 0;         ///< If positive, the process ends after this many optimizer steps.
  int traced_step = -1;  ///< In this step of a check, the results of the forward pass are summed up and logged.
};

inline constexpr const char* kSettingsVariable = "RANKWISE_OPS";

std::string to_text(const Settings& settings);
Settings parse_settings(const std::string& text);

}  // namespace rankwise::operators
