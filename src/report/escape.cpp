#include "report/escape.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <nlohmann/json.hpp>
#include <string_view>

#include "report/report.hpp"

namespace rankwise::report {
namespace {

// Inclusive ranges of the characters beyond ASCII that a terminal acts on, or that reorder or break the text around
// them. UTF-8 sorts in the order of code points, so encoded characters can be compared.
constexpr std::array<std::pair<std::string_view, std::string_view>, 5> kControlRanges{{
    {"\u0080", "\u009F"},  // C1 controls.
    {"\u061C", "\u061C"},  // The Arabic letter mark.
    {"\u200E", "\u200F"},  // Direction marks.
    {"\u2028", "\u202E"},  // Line and paragraph separators, and bidirectional overrides.
    {"\u2066", "\u2069"},  // Bidirectional isolates.
}};

/// The length in bytes of the first character, or zero if that is a control character or not valid UTF-8.
size_t printable_length(std::string_view text) {
  const auto first = static_cast<unsigned char>(text.front());
  if (first < 0x80) {
    return first == '\n' || (first >= ' ' && first != 0x7F) ? 1 : 0;
  }
  const std::string_view character = text.substr(0, std::countl_one(first));
  const auto is_within = [&](const auto& range) { return range.first <= character && character <= range.second; };
  // The JSON parser validates UTF-8 strictly and, unlike mbrtowc, whatever the locale.
  const bool is_valid = nlohmann::json::accept('"' + std::string(character) + '"');
  return is_valid && std::ranges::none_of(kControlRanges, is_within) ? character.size() : 0;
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
  // Inside $'...', the shell decodes the same escapes that one_line writes.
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
    const bool is_markup = c == '&' || c == '<' || c == '>' || c == '"' || c == '\'';
    result += is_markup ? fmt::format("&#{};", static_cast<int>(c)) : std::string(1, c);
  }
  return result;
}

std::string shell_command(const std::vector<std::string>& arguments) {
  std::string line;
  for (const std::string& argument : arguments) {
    line += (line.empty() ? "" : " ") + shell_word(argument);
  }
  return line;
}

}  // namespace rankwise::report
