#include "runtime/backend/shm/call.hpp"

#include <fmt/format.h>

#include <array>
#include <vector>

namespace rankwise::runtime {
namespace {

std::string describe(const CallSpec& call, const Members& members) {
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

Disagreement disagreement(const Members& members, const CallSpec& own, std::uint64_t number,
                          std::vector<failure::CallMismatch::Callers> groups) {
  return Disagreement{members.error(name_of(own.operation),
                                    failure::CallMismatch{fmt::format("collective #{}", number), std::move(groups)})};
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

void require_agreement(std::span<const CallSpec> calls, const Members& members, std::uint64_t number) {
  if (std::ranges::adjacent_find(calls, std::not_equal_to{}) == calls.end()) {
    return;
  }
  std::vector<std::vector<int>> groups;
  for (int rank = 0; rank < members.size(); ++rank) {
    const auto group = std::ranges::find_if(groups, [&](const auto& ranks) { return calls[ranks[0]] == calls[rank]; });
    (group == groups.end() ? groups.emplace_back() : *group).push_back(rank);
  }
  std::ranges::stable_sort(groups, {}, &std::vector<int>::size);
  std::vector<failure::CallMismatch::Callers> callers(groups.size());
  std::ranges::transform(groups, callers.begin(), [&](const std::vector<int>& ranks) {
    return failure::CallMismatch::Callers{members.job_ranks(ranks), describe(calls[ranks[0]], members)};
  });
  throw disagreement(members, calls[members.rank], number, std::move(callers));
}

void require_agreement(const std::function<const ExchangeSizes*(int)>& sizes_of, const CallSpec& call,
                       const Members& members, std::uint64_t number) {
  for (int sender = 0; sender < members.size(); ++sender) {
    for (int receiver = 0; receiver < members.size(); ++receiver) {
      const std::uint64_t sent = sizes_of(sender)[receiver].sends;
      const std::uint64_t expected = sizes_of(receiver)[sender].expects;
      if (sent != expected) {
        const size_t width = tensor::size_of(call.dtype);
        const std::vector<int> to{members.in_job[receiver]};
        const std::string send =
            fmt::format("{} with {} elements for {}", describe(call, members), sent / width, failure::list_ranks(to));
        throw disagreement(members, call, number,
                           {{{members.in_job[sender]}, send}, {to, fmt::format("it expecting {}", expected / width)}});
      }
    }
  }
}

Disagreement transfer_mismatch(const CallSpec& send, int sender, const CallSpec& receive, int receiver, int tag,
                               const Members& members) {
  const Operation own = members.rank == sender ? Operation::kSend : Operation::kReceive;
  const failure::CallMismatch clause{
      fmt::format("a message with tag {}", tag),
      {{{members.in_job[sender]}, describe(send, members)}, {{members.in_job[receiver]}, describe(receive, members)}}};
  return Disagreement{members.error(name_of(own), clause)};
}

PeerError timed_out(const Members& members, Operation operation, const failure::PeerTimeout& clause) {
  return PeerError{members.error(name_of(operation), clause)};
}

PeerError lost_peer(const Members& members, Operation operation, const failure::LostPeer& clause) {
  return PeerError{members.error(name_of(operation), clause)};
}

PeerError out_of_step_error(const Members& members, Operation operation, std::string_view first_error) {
  return lost_peer(members, operation,
                   {.detail = fmt::format("the ranks are out of step since this error: {}", first_error)});
}

PeerError group_closed(const Members& members, Operation operation) {
  return PeerError{fmt::format("{}: this rank has closed the group", members.where(name_of(operation)))};
}

}  // namespace rankwise::runtime
