#include "report/escape.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <string_view>

#include "report/report.hpp"
#include "report/utf8.hpp"

namespace rankwise::report {
namespace {

/// The length in bytes of the first character, or zero if that is a control character or not valid UTF-8.
size_t printable_length(std::string_view text) {
  const auto [code, length] = first_character(text);
  return code == '\n' || !is_control(code) ? length : 0;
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

}  // namespace rankwise::report
