#include "failure/blame/backend_error_parser.hpp"

#include <algorithm>
#include <charconv>
#include <limits>

namespace rankwise::failure {
namespace {

using Kind = RankError::Kind;

constexpr std::string_view kDisagree = ": ranks disagree in ";
constexpr std::string_view kLost = ": lost a peer: ";
constexpr std::string_view kTimedOut = ": timed out after ";
constexpr std::string_view kWaitingFor = " s waiting for ";

bool has(std::string_view text, std::string_view words) { return text.find(words) != std::string_view::npos; }

/// Empty if the words are not there.
std::string_view after(std::string_view text, std::string_view words) {
  return has(text, words) ? text.substr(text.find(words) + words.size()) : "";
}

/// From a text that begins "rank 2" or "ranks 0, 1 and 3".
std::vector<int> leading_ranks(std::string_view text) {
  std::vector<int> ranks;
  const auto skip = [&](std::string_view words) {
    const bool found = text.starts_with(words);
    text.remove_prefix(found ? words.size() : 0);
    return found;
  };
  for (bool more = skip("ranks ") || skip("rank "); more; more = skip(", ") || skip(" and ")) {
    int rank = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), rank);
    if (error != std::errc() || rank < 0) {
      break;
    }
    ranks.push_back(rank);
    text.remove_prefix(end - text.data());
  }
  return ranks;
}

/// The ranks of the smallest camps. Two ranks that differ are both named.
report::Finding disagreement_in(std::string_view text) {
  report::Finding finding{.cause = report::Cause::kCollective,
                          .summary = "ranks disagree in " + std::string(after(text, kDisagree))};
  size_t smallest = std::numeric_limits<size_t>::max();
  for (std::string_view rest = after(after(text, kDisagree), ": "); !rest.empty(); rest = after(rest, "; ")) {
    const std::vector<int> camp = leading_ranks(rest);
    if (!camp.empty() && camp.size() <= smallest) {
      smallest = camp.size();
      finding.ranks.insert(finding.ranks.end(), camp.begin(), camp.end());
    }
  }
  std::ranges::sort(finding.ranks);
  finding.ranks.erase(std::unique(finding.ranks.begin(), finding.ranks.end()), finding.ranks.end());
  return finding;
}

std::vector<int> awaited_in(std::string_view text) {
  for (const std::string_view words : {std::string_view("held up in turn by "), kWaitingFor, kLost}) {
    if (std::vector<int> ranks = leading_ranks(after(text, words)); !ranks.empty()) {
      return ranks;
    }
  }
  return {};
}

std::string call_in(std::string_view text) {
  const std::string_view before = text.substr(0, text.find(" on rank "));
  return std::string(before.substr(before.find_last_of(' ') + 1));
}

}  // namespace

std::optional<Kind> kind_of_testimony(std::string_view text) {
  const std::string_view rest = after(text, " on rank ");
  if ((has(rest, kTimedOut) && has(rest, kWaitingFor)) || (has(rest, kLost) && has(rest, "did not answer in time"))) {
    return Kind::kTimeout;
  }
  return has(rest, kLost) || has(rest, kDisagree) ? std::optional(Kind::kLostPeer) : std::nullopt;
}

JobStatus with_testimony(JobStatus job) {
  for (RankStatus& story : job.ranks) {
    if (!story.error || !kind_of_testimony(story.error->text)) {
      continue;
    }
    const std::string& text = story.error->text;
    if (has(text, kDisagree)) {
      if (!job.fault) {
        job.fault = {disagreement_in(text), story.error->time ? story.error->time : story.ended};
      }
    } else if (!story.wait || story.wait->awaited.empty()) {
      story.wait = story.wait.value_or(Wait{.call = call_in(text), .failed = true});
      story.wait->awaited = awaited_in(text);
      std::erase_if(story.wait->awaited, [&](int rank) { return job.world > 0 && rank >= job.world; });
    }
  }
  return job;
}

}  // namespace rankwise::failure
