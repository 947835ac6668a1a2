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
struct Utterance {
  Who who{};
  LogPlace place{};
  std::optional<double> clock{};
  std::string_view text{};
  std::string_view lead{};  ///< What stood before it, if it was glued to other text.
  bool is_hooked = false;   ///< It has the prefix that PyTorch gives to uncaught exceptions.
  bool is_marked = false;   ///< pytest marks it as part of an exception.
};

/// A message that the table knows. The views are into the line.
struct Sighting {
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

/// The parts of a line. `source` is who wrote the file. `learned` is a prefix that no table has, in which any digits
/// may stand for others.
std::vector<Utterance> untangle(std::string_view line, const Who& source, const LogPlace& place,
                                std::string_view learned);

/// What the dialects among `candidates` make of it. A list of ranks that ended gives one sighting for each.
std::vector<Sighting> recognise(const Utterance& utterance, const KeywordFilter::Hits& candidates);

/// At most `limit` bytes, cut between characters, and " ..." if there were more.
std::string clipped(std::string_view text, size_t limit);

/// Higher numbers are not taken for ranks.
constexpr int kMostRanks = 1 << 15;

}  // namespace rankwise::failure
