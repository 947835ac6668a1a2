#include "failure/logs/input/plain_text.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>
#include <locale>

#include "failure/logs/input/byte_scan.hpp"

namespace rankwise::failure {
namespace {

// How Python, JSON, shells, pytest's XML, syslog and `cat -v` write the escape character.
constexpr auto kSpelledEscapes =
    std::to_array<std::string_view>({"\\x1b", "\\x1B", "\\u001b", "\\u001B", "\\033", "\\e", "#x1B", "#033", "^["});

/// Writes to memory that is known to be large enough. std::string's checks would take half the time.
struct Output {
  char* begin;
  char* end;

  void add(char c) { *end++ = c; }
  void add(std::string_view text) { end = std::ranges::copy(text, end).out; }
  [[nodiscard]] std::string_view text() const { return {begin, end}; }
};

bool is_letter(char c) { return (c | 0x20) >= 'a' && (c | 0x20) <= 'z'; }

size_t skip_range(std::string_view text, size_t at, char low, char high) {
  while (at < text.size() && text[at] >= low && text[at] <= high) {
    ++at;
  }
  return at;
}

/// The length of the "[31m" or "[2K" that `text` begins with, or zero. It accepts only common codes, because it is used
/// where no real escape character precedes them.
size_t common_code_length(std::string_view text) {
  if (!text.starts_with('[')) {
    return 0;
  }
  const size_t end = skip_range(text, text.starts_with("[?") ? 2 : 1, '0', ';');
  const std::string_view finals = text.starts_with("[?") ? "hl" : "mKABCDGHJ";
  return end < text.size() && finals.find(text[end]) != kNone ? end + 1 : 0;
}

/// The length of the sequence after an escape character, by ECMA-48.
size_t sequence_length(std::string_view text) {
  if (text.empty()) {
    return 0;
  }
  if (text.front() == '[') {
    // Jenkins hides its annotations in concealed text.
    if (text.starts_with("[8mha:")) {
      return std::min(text.find('\x1b'), text.size());
    }
    const size_t end = skip_range(text, 1, '0', '?');
    return end < text.size() && text[end] >= '@' && text[end] <= '~' ? end + 1 : end;
  }
  if (std::string_view("]P_^").find(text.front()) != kNone) {
    // A string that is never closed must not swallow the error that follows it.
    const size_t end = text.find_first_of("\a\x1b");
    return end != kNone && (text[end] == '\a' || text.substr(end).starts_with("\x1b\\")) ? end : 1;
  }
  if (text.front() == '(' || text.front() == ')') {
    return std::min<size_t>(2, text.size());
  }
  return std::string_view("\\78=>M").find(text.front()) != kNone ? 1 : 0;
}

/// The ASCII character that replaces `code`, or 0 to keep it, or -1 to drop it.
int substitute(std::uint32_t code) {
  if (code > 0x2069 && code < 0x3000) {  // Progress bars and boxes, which are by far the commonest.
    return 0;
  }
  if (code == '\t' || code == 0xA0 || (code >= 0x2000 && code <= 0x200A) || code == 0x202F || code == 0x3000) {
    return ' ';
  }
  if (code == 0x2018 || code == 0x2019) {
    return '\'';
  }
  if (code == 0x201C || code == 0x201D) {
    return '"';
  }
  const bool is_invisible = code == 0x200B || code == 0x2060 || code == 0xFEFF;
  const bool is_invalid = code == 0xFFFD || (code >= 0xD800 && code <= 0xDFFF);
  const bool moves_text = code == 0x061C || code == 0x200E || code == 0x200F || (code >= 0x2028 && code <= 0x202E) ||
                          (code >= 0x2066 && code <= 0x2069);
  return code < 0xA0 || is_invisible || is_invalid || moves_text ? -1 : 0;
}

/// Each `take_` function appends the clean form of what `rest` begins with, and returns the number of bytes consumed.
size_t take_invalid(std::string_view rest, Output& plain) {
  const auto byte = static_cast<unsigned char>(rest.front());
  const bool alone = rest.size() == 1 || static_cast<unsigned char>(rest[1]) < 0x80;
  if (byte == 0xA0) {
    plain.add(' ');
  } else if (alone && byte >= 0xC0 && byte <= 0xFC && plain.end != plain.begin && is_letter(plain.end[-1])) {
    // Within a word, the byte is most likely a letter of Latin-1. A path converts UTF-32 to UTF-8.
    plain.add(std::filesystem::path(std::u32string(1, byte)).string());
  } else {
    return skip_range(rest, 1, '\x80', '\xbf');
  }
  return 1;
}

size_t take_unusual(std::string_view rest, Output& plain) {
  static const auto& codec = std::use_facet<std::codecvt<char32_t, char8_t, std::mbstate_t>>(std::locale::classic());
  const auto* begin = reinterpret_cast<const char8_t*>(rest.data());
  const char8_t* next = begin;
  std::mbstate_t state{};
  char32_t code = 0;
  char32_t* written = nullptr;
  codec.in(state, begin, begin + rest.size(), next, &code, &code + 1, written);
  const auto length = static_cast<size_t>(next - begin);
  if (length == 0) {
    return take_invalid(rest, plain);
  }
  // What browsers and consoles show for the escape character.
  if (code == 0xFFFD || code == 0x241B || code == 0x2190) {
    if (const size_t colour = common_code_length(rest.substr(length)); colour > 0) {
      return length + colour;
    }
  }
  if (const int ascii = substitute(code); ascii != 0) {
    if (ascii > 0) {
      plain.add(static_cast<char>(ascii));
    }
    return length;
  }
  size_t end = length;
  while (end + 3 <= rest.size() && rest[end] == '\xe2' && rest[end + 1] >= '\x94' && rest[end + 1] <= '\x96' &&
         (rest[end + 2] & 0xC0) == 0x80) {
    end += 3;  // Copies the rest of a progress bar without decoding it.
  }
  plain.add(rest.substr(0, end));
  return end;
}

size_t take_ascii(std::string_view rest, Output& plain) {
  const size_t taken = rest.starts_with("^[") ? 2 : 1;
  plain.add(rest.substr(0, taken));
  if (const size_t colour = common_code_length(rest.substr(taken)); colour > 0) {
    for (const std::string_view spelling : kSpelledEscapes) {
      if (plain.text().ends_with(spelling)) {
        plain.end -= spelling.size();
        return taken + colour;
      }
    }
  }
  return taken;
}

// Pasting often drops the escape character altogether. "[1m" may also be a test's parameter or a minute, so only a
// line that resets its colour is taken to have any.
void drop_bare_codes(Output& plain) {
  std::string_view rest = plain.text();
  const size_t reset = std::min(rest.find("[0m"), rest.find(";00m"));
  if (reset == kNone || rest.substr(reset).starts_with("[0m]") || rest.substr(reset).starts_with("[0ms]")) {
    return;
  }
  plain.end = plain.begin;
  while (!rest.empty()) {
    const size_t colour = common_code_length(rest);
    const bool is_colour = colour > 0 && is_digit(rest[1]) && rest[colour - 1] == 'm';
    if (!is_colour) {
      plain.add(rest.front());
    }
    rest.remove_prefix(is_colour ? colour : 1);
  }
}

}  // namespace

std::string_view PlainText::of(std::string_view line) {
  // Whole vectors are read and written past the ends, and a letter of Latin-1 becomes two bytes.
  if (padded_.size() <= line.size() + kVectorBytes) {
    padded_.resize(line.size() + kVectorBytes + 1);
    plain_.resize(2 * padded_.size());
  }
  padded_[line.copy(padded_.data(), line.size())] = '\0';
  std::string_view rest(padded_.data(), line.size());
  Output plain{plain_.data(), plain_.data()};
  bool may_have_bare_codes = false;
  while (true) {
    const char* here = &padded_[line.size() - rest.size()];
    const ByteVector bytes = load_bytes(here);
    const size_t ordinary = first_lane(kIsSpecial(bytes, load_bytes(here + 1)));
    std::memcpy(plain.end, &bytes, kVectorBytes);
    plain.end += ordinary;
    rest.remove_prefix(ordinary);
    if (rest.empty()) {
      break;
    }
    if (ordinary == kVectorBytes) {
      continue;
    }
    if (const char first = rest.front(); first == '\x1b') {
      rest.remove_prefix(1 + sequence_length(rest.substr(1)));
    } else if (first < ' ' || first > '~') {
      rest.remove_prefix(take_unusual(rest, plain));
    } else {
      may_have_bare_codes |= first == '0';
      rest.remove_prefix(take_ascii(rest, plain));
    }
  }
  if (may_have_bare_codes) {
    drop_bare_codes(plain);
  }
  return plain.text();
}

}  // namespace rankwise::failure
