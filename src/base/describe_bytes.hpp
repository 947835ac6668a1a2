#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>

namespace rankwise::base {

/// A size for people to read: "4.2 MB", "310 MB", "1.5 GB".
inline std::string describe_bytes(std::uintmax_t bytes) {
  const double megabytes = static_cast<double>(bytes) / 1e6;
  return megabytes < 999.5 ? fmt::format("{:.{}f} MB", megabytes, megabytes < 9.95 ? 1 : 0)
                           : fmt::format("{:.1f} GB", megabytes / 1e3);
}

}  // namespace rankwise::base
