#include "failure/logs/input/junit_reader.hpp"

#include <expat.h>
#include <fmt/format.h>
#include <re2/re2.h>

#include <algorithm>
#include <exception>
#include <optional>
#include <utility>

#include "base/integers.hpp"
#include "failure/logs/input/byte_scan.hpp"
#include "failure/logs/input/line_splitter.hpp"

namespace rankwise::failure {
namespace {

constexpr size_t kMostHeld = size_t{1} << 20U;
constexpr size_t kLongestTag = size_t{4} << 20U;
constexpr int kDeepest = 64;

/// expat stops at the first byte that XML forbids, and test runners write many: control characters, invalid UTF-8, bare
/// ampersands. This writes each as "#xNN", as pytest does. Declarations are escaped too, so no entity can be expanded.
std::string escape_forbidden(std::string_view xml) {
  static const RE2 kAllowed(
      R"([\x{80}-\x{D7FF}\x{E000}-\x{FFFD}\x{10000}-\x{10FFFF}]+)"
      R"(|<(?:[\w/:\x{C0}-\x{D7FF}]|!--|!\[CDATA\[|$)|&(?:[lg]t|amp|quot|apos|#9|#1[03]|#x0?[9AD]);)");
  static const RE2 kDecimal(R"(&#(\d{1,13});)");
  static const RE2 kHexadecimal("&#x([[:xdigit:]]{1,12});");
  std::string escaped;
  for (re2::StringPiece rest(xml.data(), xml.size()); !rest.empty();) {
    const char* begin = rest.data();
    unsigned code = 0;
    rest.remove_prefix(find_first({begin, rest.size()}, [](ByteVector byte, ByteVector) {
      return ((byte < ' ') & (byte != '\n') & (byte != '\r') & (byte != '\t')) | (byte == '<') | (byte == '&');
    }));
    if (rest.data() != begin || RE2::Consume(&rest, kAllowed)) {
      escaped.append(begin, rest.data());
    } else if (RE2::Consume(&rest, kDecimal, &code) || RE2::Consume(&rest, kHexadecimal, RE2::Hex(&code))) {
      const bool is_character = code < 0xD800 || (code > 0xDFFF && code <= 0x10FFFF && (code | 1U) != 0xFFFF);
      escaped += code < ' ' ? fmt::format("#x{:02X}", code)
                            : (is_character ? "&" : "#x26") + std::string(begin + 1, rest.data());
    } else {
      escaped += *begin == 0 ? "" : fmt::format("#x{:02X}", static_cast<unsigned char>(*begin));
      rest.remove_prefix(1);
    }
  }
  return escaped;
}

/// Turns "#xNN" back into the byte, whether `escape_forbidden` or pytest wrote it.
std::string unescape(std::string_view text) {
  static const RE2 kEscape("#x(?i:[0189a-f][[:xdigit:]]|7f|26|3c)");
  std::string bytes;
  for (re2::StringPiece found; kEscape.Match({text.data(), text.size()}, 0, text.size(), RE2::UNANCHORED, &found, 1);) {
    bytes.append(text.data(), found.data()) += static_cast<char>(base::leading_integer({found.data() + 2, 2}, 16));
    text.remove_prefix(found.data() + found.size() - text.data());
  }
  return bytes.append(text);
}

std::string attribute(const XML_Char** attributes, std::string_view name) {
  for (; *attributes != nullptr; attributes += 2) {
    if (name == attributes[0]) {
      return unescape(attributes[1]);
    }
  }
  return {};
}

/// pytest writes tests/test_a.py::TestB::test_c as the class "tests.test_a.TestB" and the name "test_c".
std::string test_id(const std::string& classname, const std::string& name, const std::string& file, bool by_pytest) {
  if (classname.empty() || classname == name) {
    return name;
  }
  size_t module_end = classname.size();
  while (module_end > 0) {
    const size_t part = classname.rfind('.', module_end - 1) + 1;
    if (classname[part] < 'A' || classname[part] > 'Z') {
      break;
    }
    module_end = part == 0 ? 0 : part - 1;
  }
  std::string path = classname.substr(0, module_end);
  std::ranges::replace(path, '.', '/');
  const bool has_module = !path.empty() && path != "__main__";
  if (file.ends_with(".py") && (!has_module || file.ends_with(path + ".py"))) {
    path = file;
  } else if (has_module && (by_pytest || file.ends_with(".py") || name.starts_with("test_"))) {
    path += ".py";
  } else {
    return classname + "." + name;
  }
  for (const char c : (module_end == 0 ? "." : "") + classname.substr(module_end)) {
    path += c == '.' ? "::" : std::string(1, c);
  }
  return path + "::" + name;
}

/// The text of one test case, or of a suite's output. The sink needs the outcome first, so text is held back until
/// then.
class CaseText {
 public:
  CaseText(LogOrigin origin, LogSink& sink) : origin_(std::move(origin)), sink_(sink) {}

  void fail() {
    if (lines_ && !origin_.test_failed) {
      end(false);
    }
    origin_.test_failed = true;
  }

  void add(std::string_view text) {
    held_ += text;
    at_line_start_ = text.empty() ? at_line_start_ : text.ends_with('\n');
    if (lines_ || held_.size() > kMostHeld) {
      flush();
    }
  }

  void end_line() { add(at_line_start_ ? "" : "\n"); }

  void end(bool cut_off) {
    flush();
    lines_->finish();
    lines_.reset();
    sink_.end(cut_off);
  }

 private:
  void flush() {
    if (!lines_) {
      sink_.begin(origin_);
      lines_.emplace(sink_);
    }
    lines_->feed(held_);
    held_.clear();
  }

  LogOrigin origin_;
  LogSink& sink_;
  std::optional<LineSplitter> lines_;
  std::string held_;
  bool at_line_start_ = true;
};

class JunitParser {
 public:
  JunitParser(std::filesystem::path file, LogSink& sink) : file_(std::move(file)), sink_(sink) {
    if (!expat_) {
      throw std::bad_alloc();
    }
    XML_SetUserData(expat_.get(), this);
    XML_SetElementHandler(expat_.get(), handler<&JunitParser::open>, handler<&JunitParser::close>);
    XML_SetCharacterDataHandler(expat_.get(), handler<&JunitParser::characters>);
    parse("<documents>", false);
  }

  /// Returns what is wrong with the document, or nothing.
  std::string parse(std::string_view xml, bool is_last) {
    bytes_since_event_ += xml.size();
    const XML_Status status = XML_Parse(expat_.get(), xml.data(), static_cast<int>(xml.size()), is_last ? 1 : 0);
    if (failure_) {
      std::rethrow_exception(failure_);
    }
    if (is_last) {  // The enclosing <documents> is never closed, so expat always reports an error here.
      const XML_Error error = XML_GetErrorCode(expat_.get());
      if (error == XML_ERROR_NO_ELEMENTS || error == XML_ERROR_UNCLOSED_TOKEN ||
          error == XML_ERROR_UNCLOSED_CDATA_SECTION) {
        return depth_ > 1 || !has_document_ ? "its XML is cut off" : "";
      }
    }
    const char* fault = depth_ > kDeepest                  ? "elements are nested too deeply"
                        : status != XML_STATUS_OK          ? XML_ErrorString(XML_GetErrorCode(expat_.get()))
                        : bytes_since_event_ > kLongestTag ? "a tag or comment is too long"
                                                           : nullptr;
    return fault == nullptr
               ? ""
               : fmt::format("its XML is damaged at line {} ({})", XML_GetCurrentLineNumber(expat_.get()), fault);
  }

  /// Keeps what has been read of the open case. Between cases, the sink must still learn that some are missing.
  void cut_off() {
    end_text();
    if (!case_) {
      case_.emplace(LogOrigin{.file = file_}, sink_);
    }
    case_->end(true);
  }

 private:
  // An exception must not pass through the parser's C code.
  template <auto method, typename... Arguments>
  static void handler(void* data, Arguments... arguments) {
    auto& self = *static_cast<JunitParser*>(data);
    try {
      if (!self.failure_ && self.depth_ <= kDeepest) {
        self.bytes_since_event_ = 0;
        (self.*method)(arguments...);
      }
    } catch (...) {
      self.failure_ = std::current_exception();
    }
  }

  void open(const XML_Char* element, const XML_Char** attributes) {
    const std::string_view name = element;
    const bool is_failure = name == "failure" || name == "error";
    const bool has_text = is_failure || name == "system-out" || name == "system-err";
    has_document_ |= ++depth_ > 1;
    if (name == "testsuite") {
      by_pytest_ = attribute(attributes, "name") == "pytest";
    } else if (!case_ && (name == "testcase" || has_text)) {
      LogOrigin origin{.file = file_};
      if (name == "testcase") {
        origin.test = PlainText().of(test_id(attribute(attributes, "classname"), attribute(attributes, "name"),
                                             attribute(attributes, "file"), by_pytest_));
      }
      case_.emplace(std::move(origin), sink_);
      case_depth_ = depth_;
    }
    // More deeply nested text is the output of attempts that were run again.
    if (has_text && text_depth_ == 0 && depth_ <= case_depth_ + 1) {
      text_depth_ = depth_;
      if (is_failure) {
        case_->fail();
        message_ = attribute(attributes, "message");
        type_ = attribute(attributes, "type");
      }
    }
  }

  void characters(const XML_Char* text, int length) {
    if (text_depth_ == 0) {
      return;
    }
    text_.append(text, length);
    if (text_.size() > kMostHeld) {
      // An escape may continue in the next call.
      std::string unfinished = text_.substr(std::min(text_.find('#', text_.size() - 3), text_.size()));
      text_.resize(text_.size() - unfinished.size());
      emit_text();
      text_ = std::move(unfinished);
    }
  }

  void close(const XML_Char* /*element*/) {
    if (depth_ == text_depth_) {
      end_text();
    }
    if (depth_-- == case_depth_ && case_) {
      case_->end(false);
      case_.reset();
    }
  }

  // Most runners repeat the message in the text, and one failure must not look like two.
  void emit_text() {
    text_ = unescape(text_);
    std::string_view message = message_;
    message = message.substr(0, message.find_last_not_of(" \r\n") + 1);
    const std::string_view last_line = message.substr(message.rfind('\n') + 1);
    if (text_.find(last_line.substr(std::min(last_line.find_first_not_of(' '), last_line.size()))) ==
        std::string::npos) {
      case_->add(type_.empty() || message.starts_with(type_) ? "" : type_ + ": ");
      case_->add(message);
      case_->end_line();
    }
    case_->add(text_);
    message_.clear();
    text_.clear();
  }

  void end_text() {
    if (std::exchange(text_depth_, 0) != 0) {
      emit_text();
      case_->end_line();
    }
  }

  std::filesystem::path file_;
  LogSink& sink_;
  std::unique_ptr<XML_ParserStruct, decltype(&XML_ParserFree)> expat_{XML_ParserCreate("UTF-8"), XML_ParserFree};
  std::exception_ptr failure_;
  size_t bytes_since_event_ = 0;
  int depth_ = 0;
  int case_depth_ = 0;
  int text_depth_ = 0;
  bool has_document_ = false;
  bool by_pytest_ = false;
  std::optional<CaseText> case_;
  std::string message_;
  std::string type_;
  std::string text_;
};

}  // namespace

bool is_junit(std::string_view head) {
  while (true) {
    head.remove_prefix(std::min(head.find_first_not_of(" \t\r\n"), head.size()));
    const std::string_view closer = head.starts_with("<?")          ? "?>"
                                    : head.starts_with("<!--")      ? "-->"
                                    : head.starts_with("<!DOCTYPE") ? (head.find('[') < head.find('>') ? "]>" : ">")
                                                                    : "";
    const size_t end = closer.empty() ? kNone : head.find(closer);
    if (end == kNone) {
      return head.starts_with("<testsuite") || head.starts_with("<testcase ");
    }
    head.remove_prefix(end + closer.size());
  }
}

std::string read_junit(ByteStream& text, const std::filesystem::path& file, LogSink& sink) {
  static const RE2 kOpenMessage(R"(<(?:failure|error|skipped) (?:[^"'>]|"[^"]*"|'[^']*')*("[^"]*|'[^']*))",
                                RE2::Latin1);
  constexpr size_t kLongestMessage = size_t{64} << 10U;
  constexpr size_t kLongestReference = 16;
  JunitParser parser(file, sink);
  for (bool is_last = false; !is_last;) {
    std::string_view piece = text.peek(kLongestMessage).substr(0, kLongestMessage);
    is_last = piece.size() < kLongestMessage;
    // A piece must not end within markup or a reference, whose beginning would then look forbidden.
    if (const size_t tag = piece.rfind('<'); !is_last) {
      piece = piece.substr(0, tag != 0 && tag != kNone ? tag : piece.find('&', piece.size() - kLongestReference));
    }
    if (std::string fault = parser.parse(escape_forbidden(piece), is_last); !fault.empty()) {
      parser.cut_off();
      return fault;
    }
    text.skip(piece.size());
    // expat holds a whole tag in memory, so the rest of a very long message is skipped.
    if (std::string value; piece.size() + kLongestReference >= kLongestMessage && !is_last &&
                           RE2::FullMatch({piece.data(), piece.size()}, kOpenMessage, &value)) {
      for (piece = text.peek(1); !piece.empty() && piece[0] != value[0]; piece = text.peek(1)) {
        text.skip(std::min(piece.find(value[0]), piece.size()));
      }
    }
  }
  return {};
}

}  // namespace rankwise::failure
