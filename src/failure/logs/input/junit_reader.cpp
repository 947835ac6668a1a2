#include "failure/logs/input/junit_reader.hpp"

#include <fmt/format.h>
#include <re2/re2.h>

#include <algorithm>
#include <climits>
#include <pugixml.hpp>

#include "base/integers.hpp"
#include "failure/logs/input/byte_scan.hpp"
#include "failure/logs/input/line_splitter.hpp"
#include "failure/logs/input/plain_text.hpp"

// pugixml is used because it accepts what test runners write and XML forbids: control characters, invalid UTF-8 and
// bare ampersands. It expands no entities, and keeps the part of a document that precedes an error.
namespace rankwise::failure {
namespace {

using namespace std::string_view_literals;

constexpr size_t kLargestDocument = size_t{1} << 30U;
constexpr size_t kLongestMessage = size_t{64} << 10U;

/// pytest writes a control character as "#xNN". This turns it back into the byte.
std::string unescape(const std::string& text) {
  static const RE2 kEscape("#x(?i:[0189a-f][[:xdigit:]]|7f)", RE2::Latin1);
  std::string bytes;
  re2::StringPiece rest(text);
  for (re2::StringPiece found; kEscape.Match(rest, 0, rest.size(), RE2::UNANCHORED, &found, 1);) {
    bytes.append(rest.begin(), found.begin()) += static_cast<char>(base::leading_integer({&found[2], 2}, 16));
    rest.remove_prefix(found.end() - rest.begin());
  }
  return bytes.append(rest.begin(), rest.end());
}

std::string attribute(pugi::xml_node element, const char* name) { return unescape(element.attribute(name).value()); }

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

bool is_failure(pugi::xml_node node) { return node.name() == "failure"sv || node.name() == "error"sv; }

bool has_log(pugi::xml_node node) {
  return is_failure(node) || node.name() == "system-out"sv || node.name() == "system-err"sv;
}

/// The text of a failure or of captured output, as whole lines.
std::string log_of(pugi::xml_node element) {
  std::string text;
  for (const pugi::xml_node part : element) {
    text += part.value();
  }
  text = unescape(text);
  std::string message = attribute(element, "message").substr(0, kLongestMessage);
  message.erase(message.find_last_not_of(" \r\n") + 1);
  std::string last_line = message.substr(message.rfind('\n') + 1);
  last_line.erase(0, last_line.find_first_not_of(' '));
  // Most runners repeat the message in the text, and one failure must not look like two.
  if (text.find(last_line) == std::string::npos) {
    const std::string type = attribute(element, "type");
    text.insert(0, (type.empty() || message.starts_with(type) ? "" : type + ": ") + message + "\n");
  }
  return text.empty() || text.ends_with('\n') ? std::move(text) : std::move(text) + "\n";
}

/// Gives the sink each test case, and each suite's own output, as an origin of its own.
class CaseWalker final : public pugi::xml_tree_walker {
 public:
  /// `last` is the last node that the parser has read, if it stopped there at an error.
  CaseWalker(const std::filesystem::path& file, LogSink& sink, pugi::xml_node last)
      : file_(file), sink_(sink), last_(last) {}

  bool for_each(pugi::xml_node& node) override {
    if (depth() > case_depth_) {
      return true;
    }
    const bool is_case = node.name() == "testcase"sv;
    case_depth_ = is_case || has_log(node) ? depth() : INT_MAX;
    by_pytest_ = node.name() == "testsuite"sv ? attribute(node, "name") == "pytest" : by_pytest_;
    if (is_case) {
      const std::string id =
          test_id(attribute(node, "classname"), attribute(node, "name"), attribute(node, "file"), by_pytest_);
      // Text that is nested more deeply is the output of attempts that were run again.
      emit(node, PlainText().of(id), {node.begin(), node.end()});
    } else if (has_log(node)) {
      emit(node, "", {node});
    }
    return true;
  }

  // After an error between two cases, the sink must still learn that some are missing.
  bool end(pugi::xml_node& /*document*/) override {
    if (last_) {
      sink_.begin({.file = file_});
      sink_.end(true);
    }
    return true;
  }

 private:
  void emit(pugi::xml_node node, std::string_view test, const std::vector<pugi::xml_node>& parts) {
    sink_.begin({.file = file_, .test = std::string(test), .test_failed = std::ranges::any_of(parts, is_failure)});
    LineSplitter lines(sink_);
    for (const pugi::xml_node part : parts) {
      lines.feed(has_log(part) ? log_of(part) : "");
    }
    lines.finish();
    const bool is_cut_off =
        last_ && (node == last_ || node.find_node([&](pugi::xml_node inner) { return inner == last_; }));
    last_ = is_cut_off ? pugi::xml_node() : last_;
    sink_.end(is_cut_off);
  }

  const std::filesystem::path& file_;
  LogSink& sink_;
  pugi::xml_node last_;
  int case_depth_ = INT_MAX;
  bool by_pytest_ = false;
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
  std::string xml;
  for (std::string_view piece; xml.size() < kLargestDocument && !(piece = text.peek(1)).empty();
       text.skip(piece.size())) {
    xml += piece;
  }
  std::erase(xml, '\0');  // The parser would take one for the end.
  pugi::xml_document document;
  const pugi::xml_parse_result result =
      document.load_buffer(xml.data(), xml.size(), pugi::parse_default | pugi::parse_ws_pcdata, pugi::encoding_utf8);
  pugi::xml_node last = result ? pugi::xml_node() : document.root();
  while (last.last_child()) {
    last = last.last_child();
  }
  CaseWalker walker(file, sink, last);
  document.traverse(walker);
  if (result) {
    return {};
  }
  if (!text.peek(1).empty()) {
    return "only its first 1 GiB of XML was read";
  }
  if (result.status == pugi::status_bad_cdata || xml.find('>', result.offset + 1) == std::string::npos) {
    return "its XML is cut off";
  }
  return fmt::format("its XML is damaged at line {} ({})",
                     1 + std::count(xml.begin(), xml.begin() + result.offset, '\n'), result.description());
}

}  // namespace rankwise::failure
