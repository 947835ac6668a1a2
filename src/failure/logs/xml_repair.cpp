#include "failure/logs/xml_repair.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <optional>

#include "failure/logs/byte_scan.hpp"
#include "report/utf8.hpp"

namespace rankwise::failure {
namespace {

constexpr size_t kLongestValue = size_t{64} << 10U;
constexpr size_t kEscapeLength = 4;

bool is_allowed(std::uint32_t code) {
  return code >= ' ' ? code < 0xD800 || (code >= 0xE000 && code < 0xFFFE) || (code > 0xFFFF && code <= 0x10FFFF)
                     : code == '\t' || code == '\n' || code == '\r';
}

std::optional<std::uint32_t> whole_number(std::string_view digits, int base) {
  std::uint32_t number = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number, base);
  return error == std::errc() && end == digits.data() + digits.size() ? std::optional(number) : std::nullopt;
}

void append_escape(std::string& xml, std::uint32_t byte) { xml += fmt::format("#x{:02X}", byte); }

/// Each `take_` appends the sound form of what begins `rest`, and returns how many bytes that was.
size_t take_reference(std::string_view rest, std::string& xml) {
  const size_t end = rest.substr(0, XmlRepair::kLookahead).find(';');
  const std::string_view name = end == std::string_view::npos ? "" : rest.substr(1, end - 1);
  const std::optional<std::uint32_t> code = name.starts_with("#x")  ? whole_number(name.substr(2), 16)
                                            : name.starts_with('#') ? whole_number(name.substr(1), 10)
                                                                    : std::nullopt;
  if (name == "lt" || name == "gt" || name == "amp" || name == "quot" || name == "apos" ||
      (code && is_allowed(*code))) {
    xml += rest.substr(0, end + 1);
  } else if (code && *code < ' ') {
    append_escape(xml, *code);
  } else {
    append_escape(xml, '&');
    return 1;
  }
  return end + 1;
}

size_t take_character(std::string_view rest, std::string& xml) {
  if (rest.front() == '&') {
    return take_reference(rest, xml);
  }
  const auto [code, length] = report::first_character(rest);
  const bool declares =
      rest.starts_with("<?") || (rest.starts_with("<!") && !rest.starts_with("<!--") && !rest.starts_with("<![CDATA["));
  if (length > 0 && is_allowed(code) && !declares) {
    xml += rest.substr(0, length);
    return length;
  }
  if (rest.front() != '\0') {
    append_escape(xml, static_cast<unsigned char>(rest.front()));
  }
  return 1;
}

}  // namespace

bool XmlRepair::follow(std::string_view rest) {
  const char c = rest.front();
  if (c == '<') {
    in_outcome_tag_ = rest.starts_with("<failure ") || rest.starts_with("<error ") || rest.starts_with("<skipped ");
    quote_ = 0;
  } else if (quote_ != 0 && c != quote_) {
    return ++value_length_ <= kLongestValue;
  } else if (in_outcome_tag_ && (c == '"' || c == '\'')) {
    quote_ = quote_ == 0 ? c : '\0';
    value_length_ = 0;
  } else if (c == '>') {
    in_outcome_tag_ = false;
  }
  return true;
}

size_t XmlRepair::repair(std::string_view input, bool is_last, std::string& xml) {
  const size_t end = is_last ? input.size() : input.size() - std::min(input.size(), kLookahead);
  size_t at = 0;
  while (at < end) {
    if (!in_outcome_tag_) {
      const size_t sound = find_first(input.substr(at, end - at), [](ByteVector byte, ByteVector) {
        return ((byte < ' ') & (byte != '\n')) | (byte == '<') | (byte == '&');
      });
      xml += input.substr(at, sound);
      at += sound;
    }
    if (at < end) {
      at += follow(input.substr(at)) ? take_character(input.substr(at), xml) : 1;
    }
  }
  return at;
}

std::string_view XmlUnescaper::unescape(std::string_view text, bool is_last) {
  pending_ += text;
  bytes_.clear();
  std::string_view rest = pending_;
  while (true) {
    const size_t mark = std::min(rest.find('#'), rest.size());
    bytes_ += rest.substr(0, mark);
    rest.remove_prefix(mark);
    if (rest.empty() || (rest.size() < kEscapeLength && !is_last)) {
      break;
    }
    const auto byte =
        rest.size() >= kEscapeLength && rest[1] == 'x' ? whole_number(rest.substr(2, 2), 16) : std::nullopt;
    const bool is_escape = byte && (*byte < ' ' || *byte > '~' || *byte == '&' || *byte == '<');
    bytes_ += is_escape ? static_cast<char>(*byte) : '#';
    rest.remove_prefix(is_escape ? kEscapeLength : 1);
  }
  pending_.erase(0, pending_.size() - rest.size());
  return bytes_;
}

}  // namespace rankwise::failure
