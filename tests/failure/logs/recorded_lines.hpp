#pragma once

#include <string>
#include <vector>

#include "failure/logs/input/log_reader.hpp"

namespace rankwise::failure {

/// A sink that records everything that the log reader gives it.
struct RecordedLines : LogSink {
  struct Log {
    LogOrigin origin;
    std::vector<std::string> lines{};
    std::vector<std::int64_t> numbers{};
    bool cut_off = false;
  };

  void begin(const LogOrigin& origin) override { logs.push_back({origin}); }
  void line(std::string_view text, std::int64_t number) override {
    logs.back().lines.emplace_back(text);
    logs.back().numbers.push_back(number);
  }
  void end(bool cut_off) override { logs.back().cut_off = cut_off; }

  std::vector<Log> logs;
  InputNotes notes;
};

inline RecordedLines record_lines(std::string_view bytes) {
  RecordedLines recorded;
  recorded.notes = read_log_bytes(bytes, "job.log", recorded);
  return recorded;
}

}  // namespace rankwise::failure
