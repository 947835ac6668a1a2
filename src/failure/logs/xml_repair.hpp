#pragma once

#include <string>
#include <string_view>

namespace rankwise::failure {

/// Makes what test runners write acceptable to a strict XML parser, as the content of one enclosing element.
///
/// A byte that XML forbids there becomes "#xNN", as in pytest's own reports: control characters, invalid UTF-8, the
/// ampersand of a reference that XML does not define, and the bracket of a declaration. So no entity can be declared,
/// let alone expanded. The message of an outcome is shortened, since a parser holds a whole tag in memory.
class XmlRepair {
 public:
  /// `repair` must see this far past the last byte that it takes, unless the input ends.
  static constexpr size_t kLookahead = 16;

  /// Appends to `xml`, and returns how many bytes were taken.
  size_t repair(std::string_view input, bool is_last, std::string& xml);

 private:
  /// Whether the character that begins `rest` is kept.
  bool follow(std::string_view rest);

  bool in_outcome_tag_ = false;
  char quote_ = 0;
  size_t value_length_ = 0;
};

/// Turns "#xNN" back into bytes, in text that comes in pieces.
class XmlUnescaper {
 public:
  /// The result lasts until the next call. Unless `is_last`, what may be the start of an escape is kept back.
  std::string_view unescape(std::string_view text, bool is_last);

 private:
  std::string pending_;
  std::string bytes_;
};

}  // namespace rankwise::failure
