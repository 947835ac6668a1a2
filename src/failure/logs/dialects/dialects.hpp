#pragma once

#include <span>
#include <string_view>

#include "failure/logs/fact.hpp"

// All that is known of how launchers, harnesses, backends and CI services write. Patterns are RE2's.
namespace rankwise::failure {

/// A message, as it reads once its prefixes and indentation are gone.
struct Dialect {
  Meaning meaning;
  std::string_view keyword;    ///< At least five bytes that every such line holds. No other line meets the pattern.
  std::string_view pattern{};  ///< Its named groups are those that the meaning lists.
  int status = 0;              ///< Where the pattern captures none.
  int rank = -1;               ///< Likewise.
  std::string_view remark{};   ///< Stands for {text}.
};

std::span<const Dialect> dialects();

/// What may stand before a message, in any order and number. A pattern may capture {rank}, {local}, {label}, {pid},
/// {host} and {clock}.
std::span<const std::string_view> prefixes();

/// What begins a line, so that in the middle of one it shows that two were glued together.
std::string_view seams();

}  // namespace rankwise::failure
