#include "testing/multirank/gtest/rank_side.hpp"

#include <gtest/gtest.h>
#include <stdio_ext.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "testing/multirank/gtest/test_events.hpp"

namespace rankwise::testing {
namespace {

using Kind = TestEvent::Kind;

constexpr useconds_t kStepMicroseconds = 2000;

class JournalWriter : public ::testing::EmptyTestEventListener {
 public:
  explicit JournalWriter(RankOrders orders) : orders_(std::move(orders)) {}

 private:
  // What `main` has printed so far, the parent has printed too. What the test prints must not be lost in a crash.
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

  void write(const TestEvent& event) const { append_test_event(orders_.folder, orders_.rank, event); }

  RankOrders orders_;
};

std::optional<RankOrders> take_orders() {
  const char* folder = std::getenv(kTestFolderVariable);
  const char* test = std::getenv(kTestNameVariable);
  const char* rank = std::getenv("RANK");
  const char* world = std::getenv("WORLD_SIZE");
  if (folder == nullptr || test == nullptr || rank == nullptr || world == nullptr) {
    return std::nullopt;
  }
  RankOrders orders{folder, test, std::stoi(rank), std::stoi(world)};
  // These are the parent's business, and no flag overrides them.
  for (const char* name : {"GTEST_TOTAL_SHARDS", "GTEST_SHARD_INDEX", "GTEST_SHARD_STATUS_FILE",
                           "TEST_PREMATURE_EXIT_FILE", "TEST_WARNINGS_OUTPUT_FILE"}) {
    unsetenv(name);
  }
  ::testing::TestEventListeners& listeners = ::testing::UnitTest::GetInstance()->listeners();
  delete listeners.Release(listeners.default_result_printer());
  listeners.Append(new JournalWriter(orders));
  return orders;
}

}  // namespace

const std::optional<RankOrders>& rank_orders() {
  static const std::optional<RankOrders> kOrders = take_orders();
  return kOrders;
}

void start_together(const RankOrders& orders) {
  append_test_event(orders.folder, orders.rank, {.kind = Kind::kStart});
  for (int rank = 0; rank < orders.world; ++rank) {
    while (!std::filesystem::exists(test_journal_file(orders.folder, rank))) {
      usleep(kStepMicroseconds);
    }
  }
}

}  // namespace rankwise::testing
