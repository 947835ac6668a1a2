#include "triage/plain_text.hpp"

#include <array>

#include "report/utf8.hpp"
#include "triage/byte_scan.hpp"

namespace rankwise {
namespace {

constexpr size_t kNone = std::string_view::npos;

// How Python, JSON, shells, pytest's XML, syslog and `cat -v` write the escape character.
constexpr auto kSpelledEscapes =
    std::to_array<std::string_view>({"\\x1b", "\\x1B", "\\u001b", "\\u001B", "\\033", "\\e", "#x1B", "#033", "^["});

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_letter(char c) { return (c | 0x20) >= 'a' && (c | 0x20) <= 'z'; }

size_t skip_range(std::string_view text, size_t at, char low, char high) {
  while (at < text.size() && text[at] >= low && text[at] <= high) {
    ++at;
  }
  return at;
}

/// The length of the "[31m" or "[2K" that `text` begins with, or zero. Strict, for where no escape character vouches.
size_t evident_code_length(std::string_view text) {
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

/// The ASCII that stands for a character: itself if 0, and nothing if -1.
int substitute(std::uint32_t code) {
  if (code > 0x2069 && code < 0x3000) {  // Bars and boxes, by far the commonest.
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
  const bool invisible = code == 0x200B || code == 0x2060 || code == 0xFEFF;
  return invisible || code == 0xFFFD || is_control(code) ? -1 : 0;
}

/// Each `take_` appends what the beginning of `rest` stands for, and returns how many bytes that was.
size_t take_invalid(std::string_view rest, std::string& plain) {
  const auto byte = static_cast<unsigned char>(rest.front());
  const bool alone = rest.size() == 1 || static_cast<unsigned char>(rest[1]) < 0x80;
  if (byte == 0xA0) {
    plain += ' ';
  } else if (alone && byte >= 0xC0 && byte <= 0xFC && !plain.empty() && is_letter(plain.back())) {
    append_utf8(plain, byte);  // Within a word, it is most likely a letter of Latin-1.
  } else {
    return skip_range(rest, 1, '\x80', '\xbf');
  }
  return 1;
}

size_t take_unusual(std::string_view rest, std::string& plain) {
  const auto [code, length] = first_character(rest);
  if (length == 0) {
    return take_invalid(rest, plain);
  }
  // What browsers and consoles show for the escape character.
  if (code == 0xFFFD || code == 0x241B || code == 0x2190) {
    if (const size_t colour = evident_code_length(rest.substr(length)); colour > 0) {
      return length + colour;
    }
  }
  if (const int ascii = substitute(code); ascii != 0) {
    plain.append(ascii > 0 ? 1 : 0, static_cast<char>(ascii));
    return length;
  }
  size_t end = length;
  while (end + 3 <= rest.size() && rest[end] == '\xe2' && rest[end + 1] >= '\x94' && rest[end + 1] <= '\x96' &&
         (rest[end + 2] & 0xC0) == 0x80) {
    end += 3;  // The rest of a bar.
  }
  plain.append(rest.data(), end);
  return end;
}

size_t take_ascii(std::string_view rest, std::string& plain) {
  const size_t taken = rest.starts_with("^[") ? 2 : 1;
  plain.append(rest.data(), taken);
  if (const size_t colour = evident_code_length(rest.substr(taken)); colour > 0) {
    for (const std::string_view spelling : kSpelledEscapes) {
      if (plain.ends_with(spelling)) {
        plain.resize(plain.size() - spelling.size());
        return taken + colour;
      }
    }
  }
  return taken;
}

// Pasting often drops the escape character altogether. "[1m" may also be a test's parameter or a minute, so only a
// line that resets its colour is taken to have any.
void drop_bare_codes(std::string& plain) {
  const size_t reset = std::min(plain.find("[0m"), plain.find(";00m"));
  if (reset == kNone || plain.compare(reset, 4, "[0m]") == 0 || plain.compare(reset, 5, "[0ms]") == 0) {
    return;
  }
  size_t kept = 0;
  for (size_t at = 0; at < plain.size();) {
    const size_t colour = evident_code_length(std::string_view(plain).substr(at));
    if (colour > 0 && is_digit(plain[at + 1]) && plain[at + colour - 1] == 'm') {
      at += colour;
    } else {
      plain[kept++] = plain[at++];
    }
  }
  plain.resize(kept);
}

}  // namespace

void make_plain(std::string_view line, std::string& plain) {
  plain.clear();
  bool may_have_bare_codes = false;
  while (!line.empty()) {
    const char first = line.front();
    if (first == '\x1b') {
      line.remove_prefix(1 + sequence_length(line.substr(1)));
    } else if (first < ' ' || first > '~') {
      line.remove_prefix(take_unusual(line, plain));
    } else if (const size_t ordinary = find_suspect(line); ordinary > 0) {
      plain.append(line.data(), ordinary);
      line.remove_prefix(ordinary);
    } else {
      may_have_bare_codes |= first == '0';
      line.remove_prefix(take_ascii(line, plain));
    }
  }
  if (may_have_bare_codes) {
    drop_bare_codes(plain);
  }
}

}  // namespace rankwise
