#pragma once

#include <fmt/format.h>

#include <concepts>
#include <string>
#include <string_view>

namespace rankwise::base {

/// "1 step", "2 steps", "3 passes".
std::string describe_count(std::integral auto count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : noun.ends_with('s') ? "es" : "s");
}

}  // namespace rankwise::base
