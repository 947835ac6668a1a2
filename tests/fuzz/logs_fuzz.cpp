// Reads each input as `rankwise triage` would, and renders the report. Only an Error that names the file may come of
// it.
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "report/report.hpp"
#include "tensor/error.hpp"
#include "triage/line_splitter.hpp"
#include "triage/log_triage.hpp"

namespace rankwise {
namespace {

void require(bool condition) {
  if (!condition) {
    std::abort();
  }
}

/// Holds the reader to what it promises its sink.
class CheckedTriage : public LogTriage {
 public:
  void begin(const LogOrigin& origin) override {
    require(last_number_ == 0 && printable(origin.test) == origin.test);
    last_number_ = 1;
    LogTriage::begin(origin);
  }

  void line(std::string_view text, std::int64_t number) override {
    const std::string exact(text);  // So that ASan sees a read past the end of the line.
    require(last_number_ > 0 && number >= last_number_);
    require(printable(exact) == exact && exact.find('\n') == std::string::npos && !exact.ends_with(' '));
    require(exact.size() < 3 * LineSplitter::kLongestLine);
    last_number_ = number;
    LogTriage::line(exact, number);
  }

  void end(bool cut_off) override {
    require(last_number_ > 0);
    last_number_ = 0;
    LogTriage::end(cut_off);
  }

 private:
  std::int64_t last_number_ = 0;  ///< Zero between logs.
};

void try_input(std::string_view input) {
  CheckedTriage triage;
  try {
    read_log_bytes(input, "input.log", triage);
  } catch (const Error& error) {
    require(std::string_view(error.what()).starts_with("input.log"));
    return;
  }
  const Report report = triage.report();
  const std::string text = render_text(report, false);
  require(printable(text) == text);
  require(nlohmann::json::accept(render_json(report)));
}

}  // namespace
}  // namespace rankwise

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, size_t size) {
  rankwise::try_input({reinterpret_cast<const char*>(data), size});
  return 0;
}
