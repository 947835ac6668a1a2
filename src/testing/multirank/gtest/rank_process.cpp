#include "testing/multirank/gtest/rank_process.hpp"

#include <gtest/gtest.h>
#include <stdio_ext.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "testing/multirank/gtest/test_events.hpp"

namespace rankwise::testing {
namespace {

using Kind = TestEvent::Kind;

constexpr useconds_t kPollMicroseconds = 2000;

class EventWriter : public ::testing::EmptyTestEventListener {
 public:
  explicit EventWriter(RankSettings settings) : settings_(std::move(settings)) {}

 private:
  // Drops what `main` has printed so far, which the parent has printed too. Then stops buffering, so that a crash loses
  // none of the test's output.
  void OnTestProgramStart(const ::testing::UnitTest& /*tests*/) override {
    __fpurge(stdout);
    std::setvbuf(stdout, nullptr, _IONBF, 0);
  }

  void OnTestPartResult(const ::testing::TestPartResult& part) override {
    if (!part.passed()) {
      write({part.skipped() ? Kind::kSkip : Kind::kFailure, part.file_name() == nullptr ? "" : part.file_name(),
             part.line_number(), part.message()});
    }
  }

  void OnTestEnd(const ::testing::TestInfo& test) override {
    for (int i = 0; i < test.result()->test_property_count(); ++i) {
      const ::testing::TestProperty& property = test.result()->GetTestProperty(i);
      write({.kind = Kind::kProperty, .place = property.key(), .text = property.value()});
    }
    write({.kind = Kind::kEnd});
  }

  void OnTestProgramEnd(const ::testing::UnitTest& tests) override {
    if (tests.Passed() && tests.skipped_test_count() > 0) {
      std::exit(kSkippedStatus);
    }
  }

  void write(const TestEvent& event) const { append_test_event(settings_.folder, settings_.rank, event); }

  RankSettings settings_;
};

std::optional<RankSettings> set_up_rank() {
  const char* folder = std::getenv(kTestFolderVariable);
  const char* test = std::getenv(kTestNameVariable);
  const char* rank = std::getenv("RANK");
  const char* world = std::getenv("WORLD_SIZE");
  if (folder == nullptr || test == nullptr || rank == nullptr || world == nullptr) {
    return std::nullopt;
  }
  RankSettings settings{folder, test, std::stoi(rank), std::stoi(world)};
  // These variables are meant for the parent only, and no flag can override them.
  for (const char* name : {"GTEST_TOTAL_SHARDS", "GTEST_SHARD_INDEX", "GTEST_SHARD_STATUS_FILE",
                           "TEST_PREMATURE_EXIT_FILE", "TEST_WARNINGS_OUTPUT_FILE"}) {
    unsetenv(name);
  }
  ::testing::TestEventListeners& listeners = ::testing::UnitTest::GetInstance()->listeners();
  delete listeners.Release(listeners.default_result_printer());
  listeners.Append(new EventWriter(settings));
  return settings;
}

}  // namespace

const std::optional<RankSettings>& rank_settings() {
  static const std::optional<RankSettings> kSettings = set_up_rank();
  return kSettings;
}

void wait_for_all_ranks(const RankSettings& settings) {
  append_test_event(settings.folder, settings.rank, {.kind = Kind::kStart});
  for (int rank = 0; rank < settings.world; ++rank) {
    while (!std::filesystem::exists(test_events_file(settings.folder, rank))) {
      usleep(kPollMicroseconds);
    }
  }
}

}  // namespace rankwise::testing
