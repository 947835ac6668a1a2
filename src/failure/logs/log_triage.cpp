#include "failure/logs/log_triage.hpp"

#include <fmt/format.h>
#include <re2/re2.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/describe_count.hpp"
#include "failure/blame/rank_details.hpp"
#include "failure/logs/error_collector.hpp"
#include "failure/logs/fatal_lines.hpp"
#include "failure/logs/line_numbers.hpp"
#include "failure/logs/log_findings.hpp"
#include "failure/logs/test_tracker.hpp"

namespace rankwise::failure {
namespace {

using enum Meaning;

constexpr size_t kMostFiles = 1 << 16;
constexpr size_t kLongestLine = 4096;
constexpr size_t kLongestRemembered = 200;
constexpr size_t kLongestQuote = 600;
constexpr int kMostHints = 20000;

bool is_about_tests(Meaning meaning) { return meaning >= kTestBegins; }

// The program's own word, which counts only beside other signs.
bool says_it_has_finished(std::string_view text) {
  static const RE2 kGood(R"((?i)\b(?:finished|completed?|done|success(?:ful(?:ly)?)?|succeeded|passed)\b|(?:^| )OK\b)");
  static const RE2 kBad(R"((?i)\bfail|\berror\b|abort|exit (?:code|status):? [1-9])");
  return RE2::PartialMatch({text.data(), text.size()}, kGood) && !RE2::PartialMatch({text.data(), text.size()}, kBad);
}

// Whether a job can go on after this, although it is no exception.
bool is_outlived(const Fact& fact) {
  return fact.meaning == kFatalLine || fact.meaning == kNetworkError ||
         (fact.meaning == kDriverFault && fact.status == 0);
}

/// Equal for tests that fail alike.
std::string grouping_key(const report::Finding& finding) {
  std::string text = std::string(report::to_string(finding.cause)) + finding.summary;
  for (const report::Detail& detail : finding.details) {
    text += detail.label == "suggests" ? detail.text : "";
  }
  return without_digits(text);
}

}  // namespace

class LogTriage::Impl {
 public:
  void begin(const LogOrigin& origin) {
    static const RE2 kOfTorchrun(R"(attempt_(\d{1,4})/(\d{1,4})/[^/]*$)");
    static const RE2 kOfRank(R"((?:^|[/_.-])rank[_.-]?(\d{1,4})(?:[._-][^/]*|/std(?:err|out))?$)");
    LogFile file{.name = origin.file.string()};
    source_ = {.host = std::hash<std::string>()(file.name)};
    if (RE2::PartialMatch(file.name, kOfTorchrun, &file.attempt, &source_.local)) {
      source_.host = std::hash<std::string>()(origin.file.parent_path().parent_path().string());
    } else if (!RE2::PartialMatch(file.name, "(?:local|node|group|machine)[_-]?rank")) {
      RE2::PartialMatch(file.name, kOfRank, &source_.rank);
    }
    if (files_.size() < kMostFiles && (files_.empty() || files_.back().name != file.name)) {
      files_.push_back(file);
    }
    position_ = {.file = static_cast<int>(files_.size()) - 1, .order = position_.order};
    first_order_ = position_.order + 1;
    errors_.emplace([this](Fact fact) { keep(std::move(fact)); });
    learned_.clear();

    if (source_.local >= 0 || source_.rank >= 0) {
      keep({.meaning = kIdentity, .process = source_, .position = position_});
    }
    is_test_case_ = !origin.test.empty();
    is_passed_case_ = is_test_case_ && !origin.test_failed;
    if (is_test_case_) {
      const std::string_view id = origin.test;
      const size_t file_end = id.find(".py::");
      const bool has_file = file_end != std::string_view::npos;
      tracker_.follow({.fact = {.meaning = kTestBegins, .position = position_},
                       .file = has_file ? id.substr(0, file_end + 3) : "",
                       .test = has_file ? id.substr(file_end + 5) : id,
                       .outcome = origin.test_failed ? "FAILED" : "PASSED"});
    }
  }

  void line(std::string_view text, std::int64_t number) {
    position_.line = number;
    position_.order += 1;
    const KeywordFilter::Hits hits = keywords_in(text) & enabled_;
    const bool has_glog_level =
        text.size() > 1 && (text[0] == 'E' || text[0] == 'F') && text[1] >= '0' && text[1] <= '9';
    const bool is_fatal =
        !is_passed_case_ && (hits.any() || has_glog_level) && reads_as_fatal(text.substr(0, kLongestLine));
    const bool is_wanted =
        is_fatal || (hits.any() && (hits & ~of_fatal_lines_).any()) || errors_->is_busy() || tracker_.is_in_report();
    const bool is_unknown = !is_wanted || is_passed_case_ || !read(numbers_.strip(text), hits);
    if (is_fatal && is_unknown) {
      fatal_lines_.add(
          {.meaning = kFatalLine,
           .process = last_writer_,
           .position = position_,
           .text = clipped(text.substr(std::min(text.find_first_not_of(' '), text.size())), kLongestQuote)});
    } else if (fatal_lines_.is_waiting()) {
      fatal_lines_.follow(text);
    }
    recent(position_.order).assign(text.substr(text.size() - std::min(text.size(), kLongestRemembered)));
  }

  void redrawn_bar(std::string_view bar) {
    if (fatal_lines_.is_waiting()) {
      fatal_lines_.follow_bar(bar.substr(0, kLongestLine));
    }
  }

  void end(bool cut_off) {
    flush();
    tracker_.leave_test();
    survived_ += errors_->survived();
    files_.back().is_excerpt |= errors_->began_midway();
    is_cut_off_ |= cut_off;
    const bool ends_well = is_passed_case_ || ended_well_ > std::max(first_order_ - 1, last_error_);
    bool has_finished = false;
    int progress_lines = 0;
    const std::int64_t oldest = std::max({first_order_, last_error_ + 1, position_.order + 1 - std::ssize(recent_)});
    for (std::int64_t order = oldest; order <= position_.order; ++order) {
      has_finished |= says_it_has_finished(recent(order));
      progress_lines += shows_progress(recent(order)) ? 1 : 0;
    }
    has_clean_end_ |= ends_well;
    forget_distant_errors();
    if (ends_well || (has_finished && progress_lines >= 2)) {
      drop_survived_errors(progress_lines >= 2);
    }
  }

  report::Report report() {
    report::Report report{.verdict = report::Verdict::kFailed, .findings = findings()};
    report.subject = fmt::format("{} in {}", base::describe_count(position_.order, "line"),
                                 base::describe_count(std::ssize(files_), "log"));
    if (!report.findings.empty()) {
      report.command = report.findings.front().command;
    } else if (const bool is_empty = position_.order == 0 && !has_clean_end_; is_empty || tracker_.has_overflowed()) {
      report.verdict = report::Verdict::kInconclusive;
      report.reason =
          is_empty ? "the log is empty" : "the log holds more errors than can be kept; split it, and read each part";
    } else {
      report.verdict = report::Verdict::kOk;
      report.headline = has_clean_end_ ? "the log shows no failure, and ends well"
                                       : "the log shows no failure, but no clean end either: the job may still be "
                                         "running, or have been stuck or killed without a word";
    }
    add_notes(report.notes);
    return report;
  }

 private:
  std::string& recent(std::int64_t order) { return recent_[static_cast<size_t>(order) % recent_.size()]; }

  void keep(Fact fact) {
    if (!is_harmless(fact)) {
      last_error_ = std::max(last_error_, fact.position.order);
    }
    tracker_.add(std::move(fact));
  }

  void flush() {
    errors_->flush();
    std::ranges::for_each(fatal_lines_.take(), [&](const Fact& fact) { keep(fact); });
  }

  // Returns whether the line is in a known form.
  bool read(std::string_view text, const KeywordFilter::Hits& hits) {
    bool is_known = false;
    // A long line's message is at its beginning, or was appended to its end by another writer.
    const std::string cut =
        text.size() <= 2 * kLongestLine
            ? ""
            : clipped(text, kLongestLine) + " " +
                  std::string(text.substr(std::min(text.find(' ', text.size() - kLongestLine), text.size())));
    for (const LineSegment& segment : split_line(cut.empty() ? text : cut, source_, position_, learned_)) {
      constexpr size_t kLongestPrefix = 120;
      const bool begins_traceback = segment.text.starts_with("Traceback") ||
                                    (segment.text.starts_with("File \"") && learned_.empty() && !errors_->is_busy());
      if (begins_traceback && !segment.preceding.empty() && segment.preceding.size() < kLongestPrefix &&
          !segment.preceding.starts_with("traceback")) {
        learned_ = segment.preceding;
      }
      std::vector<DialectMatch> matches = hits.any() ? match_dialects(segment, hits) : std::vector<DialectMatch>{};
      is_known |= !matches.empty();
      is_known |= errors_->read(segment, matches, recent(position_.order - 1));
      last_writer_ = segment.process;
      for (DialectMatch& match : matches) {
        follow(match);
      }
    }
    return is_known;
  }

  void follow(DialectMatch& match) {
    Fact& fact = match.fact;
    if (is_about_tests(fact.meaning)) {
      follow_tests(match);
    } else if (fact.meaning == kEndedWell) {
      // The word for one process says nothing of another that has died.
      if (fact.process.pid < 0 || !fatal_lines_.is_severe()) {
        flush();
        ended_well_ = position_.order;
      }
    } else if (fact.meaning == kSubjectHost) {
      subject_node_ = fact.node;
    } else if (fact.meaning == kFailed && fact.text.starts_with("Got exit code")) {
      fact.message = {recent(position_.order - 1)};
      keep(std::move(fact));
    } else if (fact.meaning == kSubject) {
      subject_node_ = fact.node.empty() ? subject_node_ : fact.node;
      errors_->set_subject(fact.process);
    } else if (fact.meaning == kListed || fact.meaning == kSubjectEnded || fact.meaning == kSubjectKilled) {
      if (const auto subject = errors_->subject_on(fact.process.host)) {
        const std::int64_t pid = fact.process.pid;
        fact.process = *subject;
        fact.node = std::exchange(subject_node_, "");
        fact.process.pid = std::max(pid, fact.process.pid);
        keep(std::move(fact));
      }
    } else if (fact.meaning == kIdentityHint) {
      // A program may print its identity on every line, and parsing them all would be slow.
      enabled_ &= ++hints_ < kMostHints ? enabled_ : ~dialects_that_mean(kIdentityHint);
      fact.meaning = kIdentity;
      keep(std::move(fact));
    } else {
      keep(std::move(fact));
    }
  }

  void follow_tests(const DialectMatch& match) {
    const bool is_command = match.fact.meaning >= kTestCommand;
    if (is_test_case_ && !is_command) {
      return;
    }
    if (!is_command) {
      flush();
    }
    if (match.fact.meaning == kSessionEnds) {
      ended_well_ = session_ends_[session_began_] = position_.order;
    } else if (match.fact.meaning == kSection && match.fact.text == "test session starts" &&
               session_ends_.size() < kMostFiles) {
      session_began_ = position_.order;
    }
    tracker_.follow(match);
    // pytest's summary line may be the only record of a failure.
    if (match.fact.meaning == kTestOutcome && !match.fact.text.empty() && tracker_.is_current_blank()) {
      const LineSegment reason{.process = source_, .position = position_, .text = match.fact.text, .is_marked = true};
      std::vector<DialectMatch> none;
      errors_->read(reason, none, "");
    }
  }

  // A caught exception that is followed by much output and no other trouble did not end the program.
  void forget_distant_errors() {
    constexpr std::int64_t kMuchOutput = 300;
    const auto was_caught = [](const Fact& fact) {
      return (fact.meaning == kError && fact.severity == Fact::Severity::kLogged) ||
             (is_outlived(fact) && fact.meaning != kFatalLine);
    };
    Facts& facts = tracker_.job().facts;
    const auto here = first_fact_of_file();
    std::set<std::int64_t> errors{position_.order};
    std::for_each(here, facts.end(), [&](const Fact& fact) {
      if (!was_caught(fact) && !is_harmless(fact)) {
        errors.insert(fact.position.order);
      }
    });
    const auto kept = std::remove_if(here, facts.end(), [&](const Fact& fact) {
      return was_caught(fact) && *errors.lower_bound(fact.position.order) - fact.position.order > kMuchOutput;
    });
    survived_ += facts.end() - kept;
    facts.erase(kept, facts.end());
  }

  Facts::iterator first_fact_of_file() {
    return std::ranges::partition_point(tracker_.job().facts,
                                        [&](const Fact& fact) { return fact.position.order < first_order_; });
  }

  [[nodiscard]] bool is_in_ended_session(const Fact& fact) const {
    const auto next = session_ends_.upper_bound(fact.position.order);
    return next != session_ends_.begin() && fact.position.order < std::prev(next)->second;
  }

  // If a log ends well, the program survived its caught exceptions. If work went on, it also survived a failed attempt.
  void drop_survived_errors(bool work_went_on) {
    Facts& facts = tracker_.job().facts;
    const auto here = first_fact_of_file();
    const auto has = [&](auto test) { return std::any_of(here, facts.end(), test); };
    const bool restarted = work_went_on && has([](const Fact& fact) { return fact.meaning == kFirstEnded; });
    const bool is_final = has([&](const Fact& fact) {
      if (fact.meaning == kError) {
        // Tests provoke errors on purpose, and their runner has said which of them failed.
        const bool was_caught = fact.severity == Fact::Severity::kLogged || is_in_ended_session(fact);
        return !restarted && !was_caught && !(work_went_on && fact.severity == Fact::Severity::kOutermost);
      }
      const bool is_past = is_harmless(fact) || fact.meaning == kEnqueued || is_outlived(fact) ||
                           (fact.meaning == kOutOfMemory && work_went_on) ||
                           ((fact.meaning == kOwnVerdict || fact.meaning == kOwnCause) && is_in_ended_session(fact));
      return restarted ? fact.meaning == kListed || fact.meaning == kFailed || fact.meaning == kTaskEnded : !is_past;
    });
    if (!is_final) {
      restarts_ += std::count_if(here, facts.end(), [](const Fact& fact) { return fact.meaning == kFirstEnded; });
      survived_ += restarted ? 0 : std::count_if(here, facts.end(), [](const Fact& f) { return f.meaning == kError; });
      facts.erase(std::remove_if(here, facts.end(), [](const Fact& fact) { return fact.meaning != kIdentity; }),
                  facts.end());
    }
  }

  std::vector<report::Finding> findings() {
    const LogScope& job = tracker_.job();
    const auto failed = std::ranges::count(tracker_.tests(), true, &LogScope::has_failed);
    std::vector<report::Finding> all;
    std::map<std::string, size_t> indices;
    for (const LogScope& test : tracker_.tests()) {
      const bool ends_the_log = &test == &tracker_.tests().back();
      std::vector<report::Finding> found = test.has_failed || ends_the_log
                                               ? findings_in(test.facts, files_, test.has_failed)
                                               : std::vector<report::Finding>{};
      // When output is not captured, a test's ranks print before the test's name appears.
      if (failed == 1 && !found.empty() && found[0].ranks.empty()) {
        Facts joined = test.facts;
        joined.insert(joined.end(), job.facts.begin(), job.facts.end());
        std::vector<report::Finding> more = findings_in(std::move(joined), files_, true);
        found = more[0].ranks.empty() && found[0].cause != report::Cause::kUnknown ? found : more;
      }
      if (found.empty()) {
        continue;
      }
      if (const auto [entry, is_new] = indices.emplace(grouping_key(found[0]), all.size()); !is_new) {
        all[entry->second].alike.push_back(test_id(test));
        continue;
      }
      for (report::Finding& finding : found) {
        finding.test = test_id(test);
        finding.command = repeat_command(test);
        all.push_back(std::move(finding));
      }
    }
    const bool has_tests = !all.empty();
    for (report::Finding& finding : findings_in(job.facts, files_, false)) {
      if (!has_tests || (failed != 1 && finding.cause != report::Cause::kUnknown &&
                         (finding.cause != report::Cause::kExit || !finding.ranks.empty()) &&
                         !indices.contains(grouping_key(finding)))) {
        finding.command = repeat_command(job);
        all.push_back(std::move(finding));
      }
    }
    return all;
  }

  void add_notes(std::vector<std::string>& notes) const {
    const auto note = [&](bool holds, const std::string& text) { notes.insert(notes.end(), holds ? 1 : 0, text); };
    const std::int64_t survived = survived_ + fatal_lines_.survived();
    note(survived > 0, fmt::format("the program went on after {}", base::describe_count(survived, "logged error")));
    note(restarts_ > 0,
         fmt::format("torchrun restarted the job after {}", base::describe_count(restarts_, "failed attempt")));
    note(tracker_.flaky() > 0,
         fmt::format("{} passed only when run again", base::describe_count(tracker_.flaky(), "test")));
    note(std::ranges::any_of(files_, &LogFile::is_excerpt), "the log begins in the middle of a traceback");
    note(is_cut_off_, "the log's end is cut off");
    note(tracker_.has_overflowed(), "the log holds more errors than can be kept; the later ones were not read");
  }

  TestTracker tracker_;
  std::optional<ErrorCollector> errors_;
  std::vector<LogFile> files_;
  ProcessRef source_;
  LogPosition position_;

  FatalLines fatal_lines_;
  LineNumbers numbers_;
  ProcessRef last_writer_;
  std::string subject_node_;
  std::string learned_;
  KeywordFilter::Hits of_fatal_lines_ = dialects_that_mean(kFatalLine);
  std::int64_t ended_well_ = 0;
  std::array<std::string, 16> recent_;
  KeywordFilter::Hits enabled_ = KeywordFilter::Hits().set();
  std::int64_t first_order_ = 0;
  std::int64_t last_error_ = 0;
  std::int64_t session_began_ = 0;
  std::map<std::int64_t, std::int64_t> session_ends_;  // By their beginnings.
  std::int64_t survived_ = 0;
  std::int64_t restarts_ = 0;
  int hints_ = 0;
  bool is_test_case_ = false;
  bool is_passed_case_ = false;
  bool has_clean_end_ = false;
  bool is_cut_off_ = false;
};

LogTriage::LogTriage() : impl_(std::make_unique<Impl>()) {}

LogTriage::~LogTriage() = default;

void LogTriage::begin(const LogOrigin& origin) { impl_->begin(origin); }

void LogTriage::line(std::string_view text, std::int64_t number) { impl_->line(text, number); }

void LogTriage::redrawn_bar(std::string_view bar) { impl_->redrawn_bar(bar); }

void LogTriage::end(bool cut_off) { impl_->end(cut_off); }

report::Report LogTriage::report() { return impl_->report(); }

}  // namespace rankwise::failure
