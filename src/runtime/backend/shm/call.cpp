#include "runtime/backend/shm/call.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <functional>
#include <vector>

namespace rankwise::shm {
namespace {

std::string describe(const Call& call, const Members& members) {
  if (call.operation == Operation::kBarrier) {
    return "barrier()";
  }
  std::string text = fmt::format("{}({}", name_of(call.operation), name_of(call.dtype));
  if (call.operation != Operation::kAllToAll) {
    text += fmt::format("[{}]", call.count);
  }
  if (call.reduction != Reduction::kNone) {
    text += fmt::format(", {}", name_of(call.reduction));
  }
  if (call.root >= 0 && call.root < members.size()) {
    text += fmt::format(", root {}", members.in_job[call.root]);
  }
  if (call.tensors != 1) {
    text += fmt::format(", first of {} tensors", call.tensors);
  }
  if (call.sizes != 0) {
    text += fmt::format(", sizes hashed to {:08x}", call.sizes);
  }
  return text + ")";
}

Disagreement disagreement(const Members& members, const Call& own, std::uint64_t number, std::string_view how) {
  return Disagreement{
      fmt::format("{}: ranks disagree in collective #{}: {}", members.where(name_of(own.operation)), number, how)};
}

}  // namespace

std::string_view name_of(Operation operation) {
  constexpr std::array kNames{"barrier",           "broadcast",  "reduce",         "all_reduce",
                              "sparse all_reduce", "all_gather", "reduce_scatter", "gather",
                              "scatter",           "all_to_all", "send",           "recv"};
  return kNames.at(static_cast<size_t>(operation));
}

std::string_view name_of(Reduction reduction) {
  constexpr std::array kNames{"", "SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM"};
  return kNames.at(static_cast<size_t>(reduction));
}

void require_agreement(std::span<const Call> calls, const Members& members, std::uint64_t number) {
  if (std::ranges::adjacent_find(calls, std::not_equal_to{}) == calls.end()) {
    return;
  }
  std::vector<std::vector<int>> camps;
  for (int rank = 0; rank < members.size(); ++rank) {
    const auto camp = std::ranges::find_if(camps, [&](const auto& ranks) { return calls[ranks[0]] == calls[rank]; });
    (camp == camps.end() ? camps.emplace_back() : *camp).push_back(rank);
  }
  std::ranges::stable_sort(camps, {}, &std::vector<int>::size);
  std::string how;
  for (const std::vector<int>& camp : camps) {
    how +=
        fmt::format("{}{} called {}", how.empty() ? "" : "; ", members.name(camp), describe(calls[camp[0]], members));
  }
  throw disagreement(members, calls[members.rank], number, how);
}

void require_agreement(std::span<const Dealing* const> tables, const Call& call, const Members& members,
                       std::uint64_t number) {
  for (int sender = 0; sender < members.size(); ++sender) {
    for (int receiver = 0; receiver < members.size(); ++receiver) {
      const std::uint64_t sent = tables[sender][receiver].sends;
      const std::uint64_t expected = tables[receiver][sender].expects;
      if (sent != expected) {
        const size_t width = tensor::size_of(call.dtype);
        throw disagreement(
            members, call, number,
            fmt::format("{0} called {1} with {2} elements for {3}; {3} called it expecting {4}", members.name(sender),
                        describe(call, members), sent / width, members.name(receiver), expected / width));
      }
    }
  }
}

Disagreement misfit(const Call& send, int sender, const Call& receive, int receiver, int tag, const Members& members) {
  const Operation own = members.rank == sender ? Operation::kSend : Operation::kReceive;
  return Disagreement{fmt::format("{}: ranks disagree in a message with tag {}: {} called {}; {} called {}",
                                  members.where(name_of(own)), tag, members.name(sender), describe(send, members),
                                  members.name(receiver), describe(receive, members))};
}

PeerError timed_out(const Members& members, Operation operation, Timeout timeout, std::string_view peers) {
  return PeerError{fmt::format("{}: timed out after {:g} s waiting for {}", members.where(name_of(operation)),
                               std::chrono::duration<double>(timeout).count(), peers)};
}

PeerError lost_peer(const Members& members, Operation operation, std::string_view cause) {
  return PeerError{fmt::format("{}: lost a peer: {}", members.where(name_of(operation)), cause)};
}

PeerError unusable(const Members& members, Operation operation, std::string_view failure) {
  return lost_peer(members, operation, fmt::format("the ranks are out of step since this error: {}", failure));
}

PeerError group_closed(const Members& members, Operation operation) {
  return PeerError{fmt::format("{}: this rank has closed the group", members.where(name_of(operation)))};
}

}  // namespace rankwise::shm
