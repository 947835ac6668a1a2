#pragma once

#include <list>
#include <set>
#include <string>
#include <tuple>

#include "failure/logs/line_grammar.hpp"

namespace rankwise::failure {

/// What the logs say of one test, or of everything outside tests.
struct Episode {
  std::string file{};
  std::string module{};
  std::string name{};     ///< "Suite.test[parameters]". Empty outside tests.
  std::string command{};  ///< As the log gives it, unchecked.
  LogPlace place{};
  bool has_failed = false;
  bool passed_later = false;
  Facts facts{};
  size_t bytes = 0;
  std::set<std::tuple<Who, std::int64_t, std::string>> said{};  ///< What is kept only once.
};

/// Files facts under the test that was running, or that a report is about, and forgets the tests that pass.
class TestLedger {
 public:
  /// Takes a sighting whose meaning is about tests.
  void turn(const Sighting& sighting);
  void add(Fact fact);
  void leave_test();

  /// pytest is showing a failure, in lines that have no keyword.
  [[nodiscard]] bool is_in_report() const { return is_in_report_; }
  [[nodiscard]] bool is_current_blank() const { return current_ != &job_ && current_->facts.empty(); }

  Episode& job() { return job_; }
  /// Those that failed, and those that left facts and no outcome, in order of first mention.
  [[nodiscard]] const std::list<Episode>& tests() const { return tests_; }
  [[nodiscard]] std::int64_t flaky() const { return flaky_; }
  [[nodiscard]] bool has_overflowed() const { return has_overflowed_; }

 private:
  Episode& find(const Sighting& sighting);
  void conclude(Episode& test, std::string_view outcome);
  void forget(const Episode& test);
  std::int64_t forget_if(bool (*is_over)(const Episode&));

  Episode job_;
  Episode spill_;  // Stands for tests that do not count, or for which there is no room.
  std::list<Episode> tests_;
  Episode* current_ = &job_;
  size_t bytes_ = 0;
  std::int64_t flaky_ = 0;
  std::string last_rerun_;
  bool is_in_report_ = false;
  bool reports_are_failures_ = true;
  bool has_overflowed_ = false;
};

/// As pytest would write it, where the file is known.
std::string test_id(const Episode& test);

}  // namespace rankwise::failure
