#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// The errors in which Rankwise's own backend names the ranks at fault. The runtime formats them here, and blame parses
// them here. Saved logs contain the sentences, so the wording is fixed. Ranks are those of the whole job.
namespace rankwise::failure {

/// "timed out after 5 s waiting for ranks 1 and 2, held up in turn by rank 3"
struct PeerTimeout {
  std::chrono::duration<double> timeout{};
  std::vector<int> ranks{};         ///< If empty, `detail` says who was awaited.
  std::optional<int> held_up_by{};  ///< The last rank of a chain of waits.
  std::string detail{};             ///< The rest of the sentence, with its leading punctuation.
  bool operator==(const PeerTimeout&) const = default;
};

/// "lost a peer: rank 2 is dead, and rank 1 gave up on it"
struct LostPeer {
  enum class State : std::uint8_t { kDead, kLeft, kDisconnected, kSilent, kGaveUp, kOther };

  std::vector<int> ranks{};
  State state = State::kOther;
  std::optional<int> reported_by{};  ///< The rank that lost them first, if that is not the rank with this error.
  std::string detail{};              ///< The rest of the sentence, with its leading punctuation.
  bool operator==(const LostPeer&) const = default;
};

/// "ranks disagree in collective #7: rank 1 called barrier(); ranks 0 and 2 called all_reduce(float32[8], SUM)"
struct CallMismatch {
  struct Callers {
    std::vector<int> ranks{};
    std::string call{};
    bool operator==(const Callers&) const = default;
  };

  std::string subject{};
  std::vector<Callers> groups{};  ///< The smallest first.
  bool operator==(const CallMismatch&) const = default;
};

/// An error is its `describe_call`, ": " and one clause. It has several clauses when it quotes an earlier error.
struct BackendError {
  std::string operation{};
  std::optional<PeerTimeout> timeout{};
  std::optional<LostPeer> lost{};
  std::optional<CallMismatch> mismatch{};
  std::string mismatch_text{};  ///< That clause as it was read, since a log may have cut it short.

  /// Whether the trouble began with a rank that did not answer, as opposed to one that ended or disagreed.
  [[nodiscard]] bool is_timeout() const;
};

/// "rank 2" or "ranks 0, 1 and 3".
std::string list_ranks(std::span<const int> ranks);

/// "all_reduce on rank 2 of 4". In a subgroup, `rank` is still the rank within the job.
std::string describe_call(std::string_view operation, int rank, int group_size, bool is_subgroup);

std::string describe(const PeerTimeout& clause);
std::string describe(const LostPeer& clause);
std::string describe(const CallMismatch& clause);

/// Empty if the text has no clause. The text may have a prefix, such as the name of an exception's type.
std::optional<BackendError> parse_backend_error(std::string_view text);

}  // namespace rankwise::failure
