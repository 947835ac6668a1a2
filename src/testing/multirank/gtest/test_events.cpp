#include "testing/multirank/gtest/test_events.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/clock.hpp"
#include "base/descriptor.hpp"
#include "base/json_lines.hpp"

namespace rankwise::testing {

using nlohmann::json;

std::filesystem::path test_events_file(const std::filesystem::path& folder, int rank) {
  return folder / fmt::format("rank-{}.jsonl", rank);
}

void append_test_event(const std::filesystem::path& folder, int rank, const TestEvent& event) {
  const std::filesystem::path path = test_events_file(folder, rank);
  const std::string what = "cannot write " + path.string();
  const base::Descriptor file(::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!file) {
    base::throw_errno(what);
  }
  const json line = json::array({event.kind, event.place, event.line, event.text, base::unix_seconds()});
  base::write_all(file.get(), line.dump(-1, ' ', false, json::error_handler_t::replace) + "\n", what);
}

TestEvents read_test_events(const std::filesystem::path& folder, int rank) {
  TestEvents events;
  if (const std::filesystem::path file = test_events_file(folder, rank); std::filesystem::exists(file)) {
    base::read_json_lines(file, [&](const json& fields) {
      events.push_back({fields.at(0), fields.at(1), fields.at(2), fields.at(3), fields.at(4)});
    });
  }
  return events;
}

const TestEvent* find_event(const TestEvents& events, TestEvent::Kind kind) {
  const auto found = std::ranges::find(events, kind, &TestEvent::kind);
  return found == events.end() ? nullptr : &*found;
}

}  // namespace rankwise::testing
