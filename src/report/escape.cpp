#include "report/escape.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <string_view>

#include "report/report.hpp"

namespace rankwise {
namespace {

bool is_control(std::uint32_t code) {
  const bool reorders_text = (code >= 0x202A && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
  return (code < 0x20 && code != '\n') || (code >= 0x7F && code <= 0x9F) || reorders_text;
}

/// The length in bytes of the first character, or zero if that is a control character or not valid UTF-8.
size_t printable_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  const auto length = static_cast<size_t>(std::countl_one(lead));
  if (length == 0) {
    return is_control(lead) ? 0 : 1;
  }
  if (length == 1 || length > 4 || length > text.size()) {
    return 0;
  }
  std::uint32_t code = lead & (0x7FU >> length);
  for (const char c : text.substr(1, length - 1)) {
    const auto byte = static_cast<unsigned char>(c);
    if ((byte & 0xC0U) != 0x80) {
      return 0;
    }
    code = (code << 6U) | (byte & 0x3FU);
  }
  constexpr std::array<std::uint32_t, 5> kSmallest{0, 0, 0x80, 0x800, 0x10000};
  const bool valid = code >= kSmallest[length] && code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF);
  return valid && !is_control(code) ? length : 0;
}

std::string replaced(std::string_view text, char from, std::string_view to) {
  std::string result;
  result.reserve(text.size());
  for (const char c : text) {
    result += c == from ? to : std::string_view(&c, 1);
  }
  return result;
}

std::string shell_word(const std::string& word) {
  constexpr std::string_view kPlain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,/:@%";
  if (!word.empty() && word.find_first_not_of(kPlain) == std::string::npos) {
    return word;
  }
  if (one_line(word) == word) {
    return fmt::format("'{}'", replaced(word, '\'', R"('\'')"));
  }
  // Within $'...' the shell reads the very escapes that make the text printable.
  return fmt::format("$'{}'", one_line(replaced(replaced(word, '\\', R"(\\)"), '\'', R"(\')")));
}

}  // namespace

std::string printable(const std::string& text) {
  std::string result;
  result.reserve(text.size());
  for (std::string_view rest = text; !rest.empty();) {
    const size_t length = printable_length(rest);
    if (length > 0) {
      result += rest.substr(0, length);
    } else {
      result += fmt::format("\\x{:02x}", static_cast<unsigned char>(rest.front()));
    }
    rest.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

std::string one_line(const std::string& text) { return replaced(printable(text), '\n', "\\n"); }

std::string escape_html(const std::string& text) {
  std::string result;
  result.reserve(text.size());
  for (const char c : printable(text)) {
    if (c == '&' || c == '<' || c == '>' || c == '"' || c == '\'') {
      result += fmt::format("&#{};", static_cast<int>(c));
    } else {
      result += c;
    }
  }
  return result;
}

std::string shell_command(const std::vector<std::string>& arguments) {
  std::string line;
  for (const std::string& argument : arguments) {
    line += line.empty() ? "" : " ";
    line += shell_word(argument);
  }
  return line;
}

}  // namespace rankwise
