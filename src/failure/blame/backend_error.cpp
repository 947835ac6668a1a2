#include "failure/blame/backend_error.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

namespace rankwise::failure {
namespace {
namespace wording {

constexpr std::string_view kOnRank = " on rank ";
constexpr std::string_view kTimedOut = "timed out after ";
constexpr std::string_view kWaitingFor = " s waiting for ";
constexpr std::string_view kHeldUpBy = ", held up in turn by ";
constexpr std::string_view kLost = "lost a peer: ";
constexpr std::string_view kReporter = ", and ";
constexpr std::string_view kGaveUp = " gave up on it";
constexpr std::string_view kDisagree = "ranks disagree in ";
constexpr std::string_view kCalled = " called ";

/// In the order of LostPeer::State.
constexpr std::array<std::string_view, 6> kStates{
    " is dead", " has left the group", " is gone", " did not answer in time", " gave up waiting for this rank", ""};

}  // namespace wording

/// The unread rest of a sentence. A method that finds nothing reads nothing.
struct SentenceReader {
  bool skip(std::string_view words) {
    const bool found = rest.starts_with(words);
    rest.remove_prefix(found ? words.size() : 0);
    return found;
  }

  /// Moves past the next `words`, and returns the text before them.
  std::optional<std::string_view> until(std::string_view words) {
    const size_t at = rest.find(words);
    return at == rest.npos ? std::nullopt
                           : std::optional(std::exchange(rest, rest.substr(at + words.size())).substr(0, at));
  }

  bool find_clause(std::string_view opening) { return until(fmt::format(": {}", opening)).has_value(); }

  /// Reads what `list_ranks` writes.
  std::vector<int> ranks() {
    std::vector<int> found;
    SentenceReader next = *this;
    for (bool more = next.skip("ranks ") || next.skip("rank "); more; more = next.skip(", ") || next.skip(" and ")) {
      int rank = 0;
      const auto [end, error] = std::from_chars(next.rest.data(), next.rest.data() + next.rest.size(), rank);
      if (error != std::errc() || rank < 0) {
        break;
      }
      found.push_back(rank);
      rest = next.rest = next.rest.substr(end - next.rest.data());
    }
    return found;
  }

  std::optional<int> rank_between(std::string_view before, std::string_view after) {
    SentenceReader next = *this;
    const std::vector<int> found = next.skip(before) ? next.ranks() : std::vector<int>();
    if (found.size() != 1 || !next.skip(after)) {
      return std::nullopt;
    }
    *this = next;
    return found.front();
  }

  std::string_view rest;
};

std::optional<PeerTimeout> parse_peer_timeout(SentenceReader text) {
  const auto number = text.find_clause(wording::kTimedOut) ? text.until(wording::kWaitingFor) : std::nullopt;
  if (!number) {
    return std::nullopt;
  }
  double seconds = 0;
  std::from_chars(number->data(), number->data() + number->size(), seconds);
  return PeerTimeout{std::chrono::duration<double>(seconds), text.ranks(), text.rank_between(wording::kHeldUpBy, ""),
                     std::string(text.rest)};
}

std::optional<LostPeer> parse_lost_peer(SentenceReader text) {
  if (!text.find_clause(wording::kLost)) {
    return std::nullopt;
  }
  std::vector<int> ranks = text.ranks();
  const auto state = std::ranges::find_if(wording::kStates, [&](std::string_view words) { return text.skip(words); });
  return LostPeer{std::move(ranks), static_cast<LostPeer::State>(state - wording::kStates.begin()),
                  text.rank_between(wording::kReporter, wording::kGaveUp), std::string(text.rest)};
}

std::optional<CallMismatch> parse_call_mismatch(SentenceReader text) {
  if (!text.find_clause(wording::kDisagree)) {
    return std::nullopt;
  }
  const std::optional<std::string_view> subject = text.until(": ");
  CallMismatch clause{std::string(subject.value_or(text.rest))};
  for (bool more = subject.has_value(); more;) {
    const std::optional<std::string_view> part = text.until("; ");
    SentenceReader group{part.value_or(text.rest)};
    more = part.has_value();
    std::vector<int> ranks = group.ranks();
    group.skip(ranks.empty() ? "" : wording::kCalled);
    clause.groups.push_back({std::move(ranks), std::string(group.rest)});
  }
  return clause;
}

std::string optional_rank(std::string_view before, std::optional<int> rank, std::string_view after) {
  return rank ? fmt::format("{}{}{}", before, list_ranks({&*rank, 1}), after) : "";
}

}  // namespace

bool BackendError::is_timeout() const {
  const std::string_view silent = wording::kStates[static_cast<size_t>(LostPeer::State::kSilent)];
  return timeout || (lost && describe(*lost).find(silent) != std::string::npos);
}

std::string list_ranks(std::span<const int> ranks) {
  if (ranks.size() < 2) {
    return ranks.empty() ? "" : fmt::format("rank {}", ranks.front());
  }
  return fmt::format("ranks {} and {}", fmt::join(ranks.first(ranks.size() - 1), ", "), ranks.back());
}

std::string describe_call(std::string_view operation, int rank, int group_size, bool is_subgroup) {
  return fmt::format("{}{}{} {} {}", operation, wording::kOnRank, rank, is_subgroup ? "in a group of" : "of",
                     group_size);
}

std::string describe(const PeerTimeout& clause) {
  return fmt::format("{}{:g}{}{}{}{}", wording::kTimedOut, clause.timeout.count(), wording::kWaitingFor,
                     list_ranks(clause.ranks), optional_rank(wording::kHeldUpBy, clause.held_up_by, ""), clause.detail);
}

std::string describe(const LostPeer& clause) {
  return fmt::format("{}{}{}{}{}", wording::kLost, list_ranks(clause.ranks),
                     wording::kStates.at(static_cast<size_t>(clause.state)),
                     optional_rank(wording::kReporter, clause.reported_by, wording::kGaveUp), clause.detail);
}

std::string describe(const CallMismatch& clause) {
  std::string text = std::string(wording::kDisagree) + clause.subject;
  for (const char* separator = ": "; const auto& [ranks, call] : clause.groups) {
    text += fmt::format("{}{}{}{}", std::exchange(separator, "; "), list_ranks(ranks),
                        ranks.empty() ? "" : wording::kCalled, call);
  }
  return text;
}

std::optional<BackendError> parse_backend_error(std::string_view text) {
  SentenceReader reader{text};
  const std::optional<std::string_view> before = reader.until(wording::kOnRank);
  if (!before) {
    return std::nullopt;
  }
  BackendError error{std::string(before->substr(before->find_last_of(' ') + 1)), parse_peer_timeout(reader),
                     parse_lost_peer(reader), parse_call_mismatch(reader)};
  if (reader.find_clause(wording::kDisagree)) {
    error.mismatch_text = fmt::format("{}{}", wording::kDisagree, reader.rest);
  }
  return error.timeout || error.lost || error.mismatch ? std::optional(std::move(error)) : std::nullopt;
}

}  // namespace rankwise::failure
