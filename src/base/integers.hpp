#pragma once

#include <charconv>
#include <string_view>

namespace rankwise::base {

/// The integer with which `text` begins, or 0 if there is none or it is out of range.
template <typename Integer = int>
Integer leading_integer(std::string_view text, int base = 10) {
  Integer value = 0;
  std::from_chars(text.data(), text.data() + text.size(), value, base);
  return value;
}

}  // namespace rankwise::base
