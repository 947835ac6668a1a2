#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "failure/logs/fact.hpp"
#include "failure/logs/keyword_filter.hpp"

// Applies the tables of dialects to one line. The patterns are compiled once, and shared by all threads.
namespace rankwise::failure {

/// What one process wrote on a line, without prefixes or indentation.
struct LineSegment {
  ProcessRef process{};
  LogPosition position{};
  std::optional<double> clock{};
  std::string_view text{};
  std::string_view preceding{};  ///< The text before this segment, if two writers' output ran together.
  bool is_hooked = false;        ///< The segment has the prefix that PyTorch gives to uncaught exceptions.
  bool is_marked = false;        ///< pytest's "E" marks the segment as part of an exception.
};

/// A message that a dialect matched. The views point into the line.
struct DialectMatch {
  Fact fact{};
  std::string_view file{};
  std::string_view suite{};
  std::string_view test{};
  std::string_view outcome{};
};

/// Which dialects' keywords the line holds.
KeywordFilter::Hits keywords_in(std::string_view line);

/// The dialects that have this meaning.
KeywordFilter::Hits dialects_that_mean(Meaning meaning);

/// Splits a line by writer, and strips the prefixes. `source` is the process that wrote the file. `learned` is a prefix
/// that no table has, in which any number matches any other.
std::vector<LineSegment> split_line(std::string_view line, const ProcessRef& source, const LogPosition& position,
                                    std::string_view learned);

/// Matches the dialects among `candidates`. A message that lists several ended ranks gives one match for each.
std::vector<DialectMatch> match_dialects(const LineSegment& segment, const KeywordFilter::Hits& candidates);

/// At most `limit` bytes, cut between characters, and " ..." if there were more.
std::string clipped(std::string_view text, size_t limit);

/// Higher numbers are not taken for ranks.
constexpr int kMostRanks = 1 << 15;

}  // namespace rankwise::failure
