#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string>
#include <string_view>

namespace rankwise::report {

struct Utf8Character {
  std::uint32_t code = 0;
  size_t length = 0;  ///< In bytes. Zero if the text does not begin with valid UTF-8.
};

/// `text` must not be empty.
inline Utf8Character first_character(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length == 0) {
    return {lead, 1};
  }
  if (length == 1 || length > 4 || length > text.size()) {
    return {};
  }
  std::uint32_t code = lead & (0x7FU >> length);
  for (size_t i = 1; i < length; ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    if ((byte & 0xC0U) != 0x80) {
      return {};
    }
    code = (code << 6U) | (byte & 0x3FU);
  }
  static constexpr std::array<std::uint32_t, 5> kSmallest{0, 0, 0x80, 0x800, 0x10000};
  const bool valid = code >= kSmallest[length] && code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF);
  return valid ? Utf8Character{code, length} : Utf8Character{};
}

/// `code` must be at most 0x10FFFF.
inline void append_utf8(std::string& text, std::uint32_t code) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  unsigned following = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>((0xFF80U >> following) | (code >> (6 * following)));
  while (following-- > 0) {
    text += static_cast<char>(0x80U | ((code >> (6 * following)) & 0x3FU));
  }
}

/// Whether a terminal would act on the character, or reorder or break the text around it, instead of showing it.
inline bool is_control(std::uint32_t code) {
  const bool marks_direction = code == 0x061C || code == 0x200E || code == 0x200F;
  const bool reorders_text = (code >= 0x202A && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
  const bool breaks_line = code == 0x2028 || code == 0x2029;
  return code < 0x20 || (code >= 0x7F && code <= 0x9F) || marks_direction || reorders_text || breaks_line;
}

}  // namespace rankwise::report
