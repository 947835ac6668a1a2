#pragma once

#include <list>
#include <set>
#include <string>
#include <tuple>

#include "failure/logs/line_parser.hpp"

namespace rankwise::failure {

/// What the logs say of one test, or of everything outside tests.
struct LogScope {
  std::string file{};
  std::string module{};
  std::string name{};     ///< "Suite.test[parameters]". Empty outside tests.
  std::string command{};  ///< As the log gives it, unchecked.
  bool has_failed = false;
  bool passed_later = false;
  Facts facts{};
  size_t bytes = 0;
  std::set<std::tuple<ProcessRef, std::int64_t, std::string>> seen{};  ///< Harmless facts, to drop their repeats.
};

/// Files facts under the test that was running, or that a report is about, and forgets the tests that pass.
class TestTracker {
 public:
  /// Takes a match whose meaning is about tests.
  void follow(const DialectMatch& match);
  void add(Fact fact);
  void leave_test();

  /// Whether pytest is printing a failure's report, whose lines have no keyword.
  [[nodiscard]] bool is_in_report() const { return is_in_report_; }
  [[nodiscard]] bool is_current_blank() const { return current_ != &job_ && current_->facts.empty(); }

  LogScope& job() { return job_; }
  /// The tests that failed, and those that left facts and no outcome, in order of first mention.
  [[nodiscard]] const std::list<LogScope>& tests() const { return tests_; }
  [[nodiscard]] std::int64_t flaky() const { return flaky_; }
  [[nodiscard]] bool has_overflowed() const { return has_overflowed_; }

 private:
  LogScope& find(const DialectMatch& match);
  void conclude(LogScope& test, std::string_view outcome);
  void forget(const LogScope& test);
  std::int64_t forget_if(bool (*is_over)(const LogScope&));

  LogScope job_;
  LogScope discarded_;  // Stands in for tests that do not count, or for which there is no room.
  std::list<LogScope> tests_;
  LogScope* current_ = &job_;
  size_t bytes_ = 0;
  std::int64_t flaky_ = 0;
  std::string last_rerun_;
  bool is_in_report_ = false;
  bool reports_are_failures_ = true;
  bool has_overflowed_ = false;
};

/// The test's id as pytest would write it, or its bare name if the file is unknown.
std::string test_id(const LogScope& test);

/// The arguments that run a test or a job again, or none. Logs are not to be trusted: the program is always python,
/// pytest or torchrun, and a command with any part that is not a plain path, name or option is not offered.
std::vector<std::string> repeat_command(const LogScope& scope);

}  // namespace rankwise::failure
