#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "report/cause.hpp"
#include "report/link_table.hpp"

// The result of every command, and its rendering as text, JSON and HTML.
namespace rankwise::report {

enum class Verdict : std::uint8_t {
  kIdentical,
  kRounding,
  kClose,
  kMismatch,
  kOk,
  kFailed,
  kInconclusive,
  kConsistent
};

/// In order of execution within a step.
enum class Phase : std::uint8_t { kInit, kInput, kForward, kLoss, kBackward, kUpdate, kState, kSave };

/// Where in a tensor the error lies. The tensor is seen as a matrix: its last dimension against all the others.
struct ErrorMap {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  int grid_rows = 0;
  int grid_columns = 0;
  /// Row-major. Each is the cell's largest error divided by the tensor's root mean square, or negative if not compared.
  std::vector<double> cells;

  /// The bounding box of the shard that some ranks hold, with exclusive ends.
  struct Shard {
    std::vector<int> ranks;
    std::int64_t row_begin = 0;
    std::int64_t row_end = 0;
    std::int64_t column_begin = 0;
    std::int64_t column_end = 0;
  };
  std::vector<Shard> shards;
};

/// One labelled line of evidence, such as "where" or "advice". The text may span lines.
struct Detail {
  std::string label;
  std::string text;
};

/// One thing that is wrong: a tensor that differs, or a run that died.
struct Finding {
  std::string run = "actual";  ///< Or "reference".
  Cause cause = Cause::kNone;
  std::vector<int> ranks;  ///< Culprits, never victims. Empty when unknown.
  std::optional<int> step;
  std::optional<Phase> phase;
  std::string name;   ///< Empty for a failed run.
  std::string model;  ///< The model's class, when the program has several.
  std::optional<std::vector<std::int64_t>> shape;
  std::string summary;          ///< One line: the cause in words.
  std::string source;           ///< The program's line, such as "train.py:41", if one is known.
  std::string operator_name;    ///< Such as "aten::mm", if one is known.
  std::optional<double> error;  ///< Relative to the reference's norm. May be infinite.
  std::optional<double> noise;  ///< The error that rounding alone causes, relative to the same norm.
  std::vector<Detail> details;
  std::optional<ErrorMap> map;
  std::vector<std::array<int, 2>> links;  ///< For `transport`: each sender and receiver between which data went wrong.

  std::string test;                  ///< The failed test, if the finding comes from one.
  std::vector<std::string> alike;    ///< Other tests that fail in the same way.
  std::vector<std::string> command;  ///< The command that reproduces this finding alone.
  std::string log_file;              ///< The log file in which the finding was seen, if any.
  std::int64_t log_line = 0;
};

/// One compared tensor. The figures are relative to the reference's norm and may be infinite.
struct TensorRow {
  int step = 0;
  Phase phase = Phase::kInit;
  std::string name;
  std::vector<std::int64_t> shape;
  double error = 0;
  double noise = 0;  ///< Zero where none was measured.
  double limit = 0;  ///< The largest error that passes.
  bool wrong = false;
};

/// The calls of one operator under `rankwise ops`.
struct OperatorRow {
  std::string name;
  std::int64_t calls = 0;
  std::int64_t judged = 0;
  std::int64_t wrong = 0;
  std::int64_t unrepeatable = 0;
  double worst = 0;  ///< The largest error over its limit. May be infinite.

  OperatorRow& operator+=(const OperatorRow& other);
};

/// Something that was not compared, or that the recorded steps never exercised.
struct Unchecked {
  std::string name;
  std::string why;

  bool operator==(const Unchecked&) const = default;
};

/// What a program was compared with: a reference run, only a repeat of itself, or only the rules.
enum class Basis : std::uint8_t { kReference, kRepeat, kRules };

struct Report {
  Verdict verdict = Verdict::kInconclusive;
  std::string reason;    ///< Why the verdict is inconclusive or only consistent, and what to change.
  std::string headline;  ///< Replaces the usual words after the verdict.
  std::string subject;   ///< What was compared, such as "4 ranks against 1 rank, 3 optimizer steps".
  std::int64_t compared = 0;
  std::int64_t not_compared = 0;
  std::int64_t consequences = 0;  ///< Wrong tensors that follow from the findings, and are not listed.
  std::optional<double> sensitivity;
  std::vector<Finding> findings;  ///< The first is the headline.
  std::vector<Finding> warnings;  ///< Probably faults, but possibly intended.
  std::vector<Unchecked> unchecked;
  std::optional<Basis> basis;
  std::vector<std::string> neutralised;  ///< Legitimate differences that were removed.
  std::vector<std::string> notes;
  std::vector<std::string> command;  ///< The command that reproduces the report.
  std::string out;                   ///< The folder that keeps the logs and traces, if any.
  bool logs_removed = false;
  std::vector<TensorRow> tensors;      ///< In order of execution.
  std::vector<OperatorRow> operators;  ///< The worst first.
  /// With several layouts, the report of each. The other fields are then those of the worst.
  std::vector<Report> layouts;
  std::optional<std::string> arguments;  ///< What this layout adds to the program's, as a shell would be given it.
  std::optional<LinkTable> link_table;
  std::vector<std::int64_t> peak_memory;  ///< Resident bytes, by rank. Only the report of a launched job has them.
};

/// Removes duplicates, keeping the first of each.
void remove_repeats(std::vector<Unchecked>& items);

/// Lists in `finding`, which is about the first of `names`, some of the others.
void name_the_others(const std::vector<std::string>& names, Finding& finding);

const char* to_string(Verdict verdict);
const char* to_string(Phase phase);
const char* to_string(Basis basis);

/// 0 nothing wrong, 1 something wrong, 3 inconclusive.
int exit_status(Verdict verdict);
/// With `strict`, a warning or the verdict `consistent` gives 1 too.
int exit_status(const Report& report, bool strict);

/// "rank 2", "ranks 2 and 3", "ranks 0-7 and 9". A negative rank stands for a process that a log does not name.
std::string describe_ranks(const std::vector<int>& ranks);

/// A shape as in "[10, 16]".
std::string describe_shape(const std::vector<std::int64_t>& shape);

/// The report for a terminal: about one screen, verdict first, with users' text made `printable`.
std::string render_text(const Report& report, bool colour);
std::string render_json(const Report& report);
std::string render_html(const Report& report);
/// One test case for each layout, or one in all. Each fails if its exit status would be 1.
std::string render_junit(const Report& report, bool strict);

/// `text` with each byte of a control character, a bidirectional override or invalid UTF-8 written as \xNN, so that it
/// cannot send commands to a terminal. Newlines are kept.
std::string printable(const std::string& text);

}  // namespace rankwise::report
