#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "failure/collectives/call_faults.hpp"

namespace rankwise::failure {

/// Pairs the calls of one job's ranks, checks each once all its parts are in, and then forgets it.
class CallLedger {
 public:
  /// A rank's events come in its own order. Those of different ranks may come in any.
  void add(int rank, Happening&& happening);

  /// The rank's earlier calls will never be added.
  void note_gap() { has_gap_ = true; }

  /// Checks what is ready. Call it when every rank's log has been read to its end.
  void settle();

  /// Checks the calls of which parts are missing. With `all_finished`, a missing part of a collective is a fault.
  void close(bool all_finished);

  /// The earliest fault so far.
  [[nodiscard]] std::optional<CallFault> fault() const;
  [[nodiscard]] std::optional<Wait> wait_of(int rank) const;
  [[nodiscard]] std::optional<std::string> nan_note() const;
  [[nodiscard]] std::int64_t checked() const { return checked_; }
  [[nodiscard]] std::int64_t unchecked() const { return unchecked_; }

 private:
  /// What the parts of one call have in common. A collective has no peers or tag.
  struct Key {
    const CallGroup* group = nullptr;
    int from = kEveryone;
    int to = kEveryone;
    int tag = 0;
    std::int64_t sequence = 0;

    auto operator<=>(const Key&) const = default;
    [[nodiscard]] Key channel() const { return {group, from, to, tag}; }
  };

  struct Open {
    Key key;
    Part part;
    bool blocked = false;
  };

  struct Rank {
    std::map<std::uint64_t, Open> open;
    /// Calls that returned as soon as they were queued on a device, and that some peer has not joined yet.
    std::deque<Open> queued;
    std::optional<Open> failed;
    double failed_at = 0;
    bool timed_out = false;
    std::map<Key, std::int64_t> made;  ///< The sequence of its latest call on each channel.
  };

  [[nodiscard]] static Key key_of(const CallGroup& group, const Part& part, int peer, std::int64_t sequence);
  void enter(int rank, Call&& call);
  void complete(int rank, Completion&& completion);
  void join(const Key& key, Part part);
  void withdraw(const Open& open);
  bool examine(const Key& key, std::vector<Part>& parts, bool is_last_chance);
  [[nodiscard]] bool is_excused(const Key& key, const std::vector<Part>& parts) const;
  void forget_oldest();
  void convict(const Key& key, CallFault fault);
  [[nodiscard]] std::vector<int> absent_from(const Open& open, std::optional<double> deadline) const;

  std::set<CallGroup> groups_;
  std::map<int, Rank> ranks_;
  std::map<Key, std::vector<Part>> meetings_;
  std::set<Key> touched_;
  std::set<std::pair<const CallGroup*, int>> wildcards_;  ///< Members that have received from any rank.
  std::deque<std::uint64_t> recently_sent_;
  std::vector<std::pair<int, Incident>> races_;
  std::vector<std::pair<int, Incident>> nans_;
  /// The first of each channel, with its sequence. Later calls on that channel are its consequences.
  std::map<Key, std::pair<std::int64_t, CallFault>> faults_;
  bool has_gap_ = false;
  std::int64_t checked_ = 0;
  std::int64_t unchecked_ = 0;
};

}  // namespace rankwise::failure
