#include "failure/logs/line_grammar.hpp"

#include <re2/re2.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <csignal>
#include <deque>
#include <utility>

#include "base/error.hpp"
#include "failure/blame/first_failure.hpp"
#include "failure/logs/dialects.hpp"

namespace rankwise::failure {
namespace {

constexpr size_t kLongestText = 600;

class Pattern {
 public:
  using Groups = std::array<re2::StringPiece, 8>;

  explicit Pattern(std::string_view source) : regex_(std::string(source)) {
    if (!regex_.ok() || regex_.NumberOfCapturingGroups() >= static_cast<int>(Groups().size())) {
      throw base::Error("the pattern " + std::string(source) + " is wrong or has too many groups: " + regex_.error());
    }
  }

  bool match(std::string_view text, size_t from, RE2::Anchor anchor, Groups& groups) const {
    return regex_.Match({text.data(), text.size()}, from, text.size(), anchor, groups.data(),
                        regex_.NumberOfCapturingGroups() + 1);
  }

  [[nodiscard]] std::string_view group(const Groups& groups, const char* name) const {
    const auto& names = regex_.NamedCapturingGroups();
    const auto found = names.find(name);
    return found == names.end() ? "" : std::string_view(groups[found->second].data(), groups[found->second].size());
  }

 private:
  RE2 regex_;
};

std::vector<std::string_view> keywords() {
  std::vector<std::string_view> words;
  std::ranges::transform(dialects(), std::back_inserter(words), &Dialect::keyword);
  return words;
}

struct Grammar {
  Grammar() {
    std::ranges::for_each(prefixes(), [&](std::string_view source) { before.emplace_back(source); });
    std::ranges::for_each(dialects(), [&](const Dialect& dialect) { messages.emplace_back(dialect.pattern); });
  }

  KeywordFilter filter{keywords()};
  Pattern seam{seams()};
  std::deque<Pattern> before;
  std::deque<Pattern> messages;
};

const Grammar& grammar() {
  static const Grammar kGrammar;
  return kGrammar;
}

template <typename Number>
void read_number(std::string_view text, Number& number) {
  std::from_chars(text.data(), text.data() + text.size(), number);
}

void read_rank(std::string_view text, int& rank) {
  read_number(text, rank);
  rank = rank < kMostRanks ? rank : -1;
}

void read_names(const Pattern& pattern, const Pattern::Groups& groups, Who& who) {
  read_rank(pattern.group(groups, "rank"), who.rank);
  read_rank(pattern.group(groups, "local"), who.local);
  read_rank(pattern.group(groups, "label"), who.label);
  read_rank(pattern.group(groups, "member"), who.member);
  read_number(pattern.group(groups, "pid"), who.pid);
}

// "0-1,3", "0 2" or "1, 2".
std::vector<int> read_ranks(std::string_view text) {
  constexpr size_t kMostListed = 4096;
  static const RE2 kRange(R"((\d{1,5})(?:-(\d{1,5}))?)");
  std::vector<int> ranks;
  re2::StringPiece rest(text.data(), text.size());
  int first = 0;
  for (std::string last; RE2::FindAndConsume(&rest, kRange, &first, &last);) {
    for (int rank = first;
         rank <= std::min(last.empty() ? first : std::stoi(last), kMostRanks) && ranks.size() < kMostListed; ++rank) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

// A number, a name, or the beginning of strsignal's words.
int read_signal(std::string_view text) {
  constexpr std::array<std::pair<std::string_view, int>, 10> kWords{{{"Segm", SIGSEGV},
                                                                     {"Abort", SIGABRT},
                                                                     {"Bus", SIGBUS},
                                                                     {"Illeg", SIGILL},
                                                                     {"Float", SIGFPE},
                                                                     {"Killed", SIGKILL},
                                                                     {"Termin", SIGTERM},
                                                                     {"Broken", SIGPIPE},
                                                                     {"Hangup", SIGHUP},
                                                                     {"Interr", SIGINT}}};
  for (const auto& [word, number] : kWords) {
    if (text.starts_with(word)) {
      return number;
    }
  }
  for (int number = 1; number < NSIG; ++number) {
    if (text == signal_name(number) || text == std::to_string(number)) {
      return number;
    }
  }
  return SIGKILL;
}

std::optional<double> read_clock(std::string_view text) {
  static const RE2 kClock(R"((\d\d):(\d\d):([\d.]+))");
  double hours = 0;
  double minutes = 0;
  double seconds = 0;
  const bool is_time = RE2::FullMatch({text.data(), text.size()}, kClock, &hours, &minutes, &seconds);
  return is_time ? std::optional((hours * 60 + minutes) * 60 + seconds) : std::nullopt;
}

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  return text.substr(0, text.find_last_not_of(" \t`") + 1);
}

bool peel_learned(std::string_view learned, std::string_view& text) {
  if (learned.empty()) {
    return false;
  }
  constexpr std::string_view kDigits = "0123456789";
  std::string_view rest = text;
  while (!learned.empty() && !rest.empty()) {
    const size_t wanted = std::min(learned.find_first_not_of(kDigits), learned.size());
    const size_t found = std::min(rest.find_first_not_of(kDigits), rest.size());
    if ((wanted == 0) != (found == 0) || (wanted == 0 && learned[0] != rest[0])) {
      return false;
    }
    learned.remove_prefix(std::max<size_t>(wanted, 1));
    rest.remove_prefix(std::max<size_t>(found, 1));
  }
  text = learned.empty() ? trimmed(rest) : text;
  return learned.empty();
}

bool peel_one(Utterance& utterance) {
  Pattern::Groups groups;
  for (const Pattern& prefix : grammar().before) {
    if (!prefix.match(utterance.text, 0, RE2::ANCHOR_START, groups)) {
      continue;
    }
    Who& who = utterance.who;
    const int label = who.label;
    read_names(prefix, groups, who);
    who.label = label >= 0 ? label : who.label;
    who.host += (who.label - label) + std::hash<std::string_view>()(prefix.group(groups, "host")) -
                std::hash<std::string_view>()("");
    if (const std::string_view clock = prefix.group(groups, "clock"); !clock.empty()) {
      utterance.clock = read_clock(clock);
    }
    const std::string_view rest = utterance.text.substr(groups[0].size());
    utterance.is_hooked |= !prefix.group(groups, "rank").empty() && rest.starts_with(' ');
    utterance.is_marked |= trimmed(utterance.text.substr(0, groups[0].size())) == "E";
    utterance.text = trimmed(rest);
    return true;
  }
  return false;
}

bool is_about_its_writer(Meaning meaning) {
  using enum Meaning;
  constexpr std::array kOwn{kCrashed, kComplaint, kGrumble, kWaitedIn, kEnqueued, kCalled, kAbsent, kDisagreed};
  return std::ranges::count(kOwn, meaning) > 0;
}

Sighting read_sighting(const Utterance& utterance, const Dialect& dialect, const Pattern& pattern,
                       const Pattern::Groups& groups) {
  const auto group = [&](const char* name) { return pattern.group(groups, name); };
  Fact fact{.meaning = dialect.meaning,
            .who = {.rank = dialect.rank, .host = utterance.who.host},
            .place = utterance.place,
            .writer = utterance.who.pid,
            .clock = utterance.clock,
            .status = dialect.status,
            .text = clipped(dialect.remark.empty() ? group("text") : dialect.remark, kLongestText),
            .group = clipped(group("group"), 40),
            .ranks = read_ranks(group("ranks"))};
  if (is_about_its_writer(dialect.meaning)) {
    fact.who = utterance.who;
  } else if (utterance.text.starts_with("exiting process")) {
    fact.who.pid = utterance.who.pid;
  }
  read_names(pattern, groups, fact.who);
  read_number(group("number"), fact.number);
  read_number(group("world"), fact.number);
  read_number(group("status"), fact.status);
  if (!group("signal").empty()) {
    fact.status = -read_signal(group("signal"));
  }
  fact.status = std::max(fact.status, -NSIG);
  return {std::move(fact), group("file"), group("suite"), group("test"), group("outcome")};
}

}  // namespace

std::string clipped(std::string_view text, size_t limit) {
  if (text.size() <= limit) {
    return std::string(text);
  }
  while (limit > 0 && (static_cast<unsigned char>(text[limit]) & 0xC0U) == 0x80) {
    --limit;
  }
  return std::string(text.substr(0, limit)) + " ...";
}

KeywordFilter::Hits keywords_in(std::string_view line) { return grammar().filter.find(line); }

KeywordFilter::Hits dialects_that_mean(Meaning meaning) {
  KeywordFilter::Hits chosen;
  for (size_t i = 0; i < dialects().size(); ++i) {
    chosen[i] = dialects()[i].meaning == meaning;
  }
  return chosen;
}

std::vector<Utterance> untangle(std::string_view line, const Who& source, const LogPlace& place,
                                std::string_view learned) {
  constexpr size_t kMostParts = 64;
  constexpr int kMostPrefixes = 12;
  std::vector<Utterance> parts;
  Utterance next{.who = source, .place = place, .text = trimmed(line)};
  while (parts.size() < kMostParts) {
    Utterance& part = parts.emplace_back(next);
    for (int peeled = 0; peeled < kMostPrefixes && (peel_one(part) || peel_learned(learned, part.text));) {
      ++peeled;
    }
    Pattern::Groups groups;
    const size_t from = part.text.starts_with("Original T") ? 10 : 1;
    if (part.text.size() <= from || !grammar().seam.match(part.text, from, RE2::UNANCHORED, groups)) {
      break;
    }
    const auto seam = static_cast<size_t>(groups[0].data() - part.text.data());
    next = part;
    next.text = part.text.substr(seam);
    part.text = trimmed(part.text.substr(0, seam));
    next.lead = part.text;
    if (next.text.starts_with('[')) {
      next.who = {.label = next.text.starts_with("[r") ? part.who.label : -1, .host = part.who.host};
      next.is_hooked = false;
    }
  }
  return parts;
}

std::vector<Sighting> recognise(const Utterance& utterance, const KeywordFilter::Hits& candidates) {
  std::vector<Sighting> sightings;
  Pattern::Groups groups;
  for (size_t i = 0; i < dialects().size(); ++i) {
    const Dialect& dialect = dialects()[i];
    if (!candidates[i] || dialect.pattern.empty() ||
        !grammar().messages[i].match(utterance.text, 0, RE2::UNANCHORED, groups)) {
      continue;
    }
    Sighting sighting = read_sighting(utterance, dialect, grammar().messages[i], groups);
    if (sighting.fact.ranks.empty() || dialect.meaning == Meaning::kAbsent) {
      sightings.push_back(std::move(sighting));
      continue;
    }
    for (const int rank : std::exchange(sighting.fact.ranks, {})) {
      (dialect.meaning == Meaning::kEnded ? sighting.fact.who.rank : sighting.fact.who.label) = rank;
      sightings.push_back(sighting);
    }
  }
  return sightings;
}

}  // namespace rankwise::failure
