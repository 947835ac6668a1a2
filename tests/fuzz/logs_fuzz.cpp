// Reads each input as `rankwise triage` would, and renders the report. The only failure allowed is an Error that names
// the file.
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "base/error.hpp"
#include "failure/logs/input/line_splitter.hpp"
#include "failure/logs/log_triage.hpp"
#include "report/report.hpp"

namespace rankwise {
namespace {

void require(bool condition) {
  if (!condition) {
    std::abort();
  }
}

/// Checks the guarantees that LogSink documents.
class CheckedTriage : public failure::LogTriage {
 public:
  void begin(const failure::LogOrigin& origin) override {
    require(last_number_ == 0 && report::printable(origin.test) == origin.test);
    last_number_ = 1;
    failure::LogTriage::begin(origin);
  }

  void line(std::string_view text, std::int64_t number) override {
    const std::string exact(text);  // So that ASan sees a read past the end of the line.
    require(last_number_ > 0 && number >= last_number_);
    require(report::printable(exact) == exact && exact.find('\n') == std::string::npos && !exact.ends_with(' '));
    require(exact.size() < 3 * failure::LineSplitter::kLongestLine);
    last_number_ = number;
    failure::LogTriage::line(exact, number);
  }

  void end(bool cut_off) override {
    require(last_number_ > 0);
    last_number_ = 0;
    failure::LogTriage::end(cut_off);
  }

 private:
  std::int64_t last_number_ = 0;  ///< Zero between logs.
};

void try_input(std::string_view input) {
  CheckedTriage triage;
  try {
    failure::read_log_bytes(input, "input.log", triage);
  } catch (const base::Error& error) {
    require(std::string_view(error.what()).starts_with("input.log"));
    return;
  }
  const report::Report report = triage.report();
  const std::string text = report::render_text(report, false);
  require(report::printable(text) == text);
  require(nlohmann::json::accept(report::render_json(report)));
}

}  // namespace
}  // namespace rankwise

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, size_t size) {
  rankwise::try_input({reinterpret_cast<const char*>(data), size});
  return 0;
}
