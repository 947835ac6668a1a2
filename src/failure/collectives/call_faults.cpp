#include "failure/collectives/call_faults.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <numeric>

#include "base/describe_count.hpp"
#include "failure/blame/vote.hpp"
#include "failure/collectives/sketch.hpp"

namespace rankwise::failure {
namespace {

constexpr size_t kMostLines = 4;

std::vector<const CallPart*> pointers_to(const std::vector<CallPart>& parts) {
  std::vector<const CallPart*> pointers(parts.size());
  std::iota(pointers.begin(), pointers.end(), parts.data());
  return pointers;
}

std::vector<int> ranks_of(const std::vector<const CallPart*>& group) {
  std::vector<int> ranks(group.size());
  std::ranges::transform(group, ranks.begin(), &CallPart::rank);
  return ranks;
}

CallFault fault_of(report::Cause cause, const std::vector<const CallPart*>& culprits, std::string summary) {
  CallFault fault{.finding = {.cause = cause, .ranks = ranks_of(culprits), .summary = std::move(summary)}};
  std::vector<int>& ranks = fault.finding.ranks;
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  for (const CallPart* part : culprits) {
    fault.time = std::min(fault.time.value_or(part->call.time), part->call.time);
  }
  return fault;
}

/// "all_reduce(float32 [8], SUM)".
std::string signature_of(const Call& call) {
  std::vector<std::string> words;
  if (call.operation != Operation::kBarrier) {
    words.push_back(call.dtype);
  }
  for (size_t i = 0; i < std::min(call.shapes.size(), kMostLines) && !words.empty(); ++i) {
    words[0] += " " + report::describe_shape(call.shapes[i]);
  }
  if (call.reduction != Reduction::kNone) {
    words.emplace_back(name_of(call.reduction));
  }
  if (call.root != kEveryone) {
    words.push_back(
        fmt::format("{} {}", is_point_to_point(call.operation) ? "peer" : "root", call.group.members[call.root]));
  }
  return fmt::format("{}({})", name_of(call.operation), fmt::join(words, ", "));
}

void add_sites(const std::vector<CallPart>& parts, bool with_signature, report::Finding& finding) {
  const auto line_of = [&](const CallPart* part) {
    const std::string& site = part->call.site;
    return with_signature ? signature_of(part->call) + (site.empty() ? "" : " at " + site) : site;
  };
  const auto groups = Vote(pointers_to(parts), line_of).groups;
  for (size_t i = groups.size(), shown = 0; i-- > 0; ++shown) {
    if (const std::string line = line_of(groups[i][0]); !line.empty() && (shown < kMostLines || i == 0)) {
      finding.details.push_back({groups.size() == 1 ? "called at" : report::describe_ranks(ranks_of(groups[i])), line});
    }
  }
}

std::vector<tensor::Shape> squeezed_shapes(const Call& call) {
  std::vector<tensor::Shape> shapes(call.shapes.size());
  std::ranges::transform(call.shapes, shapes.begin(), squeezed);
  return shapes;
}

std::optional<CallFault> find_other_signature(const std::vector<CallPart>& parts) {
  const bool is_message = is_point_to_point(parts[0].call.operation);
  const Vote vote(pointers_to(parts), [&](const CallPart* part) {
    const Call& call = part->call;
    return std::tuple(is_message ? Operation::kSend : call.operation, call.reduction, is_message ? 0 : call.root,
                      call.operation == Operation::kBarrier ? "" : call.dtype, squeezed_shapes(call));
  });
  if (vote.is_unanimous()) {
    return std::nullopt;
  }
  const Call& usual = vote.groups.front()[0]->call;
  const auto calls = [](const std::vector<const CallPart*>& group) {
    return fmt::format("{} call{} {}", report::describe_ranks(ranks_of(group)), group.size() == 1 ? "s" : "",
                       signature_of(group[0]->call));
  };
  return fault_of(
      report::Cause::kCollective, vote.minority(),
      fmt::format("{} where {}, in {}", calls(vote.groups.back()), calls(vote.groups.front()), describe_call(usual)));
}

const Payload* payload_for(const CallPart& sender, int member) {
  const std::vector<Payload>& sent = sender.call.sent;
  if (member < std::ssize(sent) && sent[member].peer == member) {
    return &sent[member];
  }
  const auto found =
      std::ranges::find_if(sent, [&](const Payload& p) { return p.peer == member || p.peer == kEveryone; });
  return found == sent.end() ? nullptr : &*found;
}

/// A payload as one rank sent it, and as another expected or received it.
struct Transfer {
  const CallPart* from;
  const CallPart* to;
  const Payload* sent;
  const Payload* arrived;
};

template <typename Arrivals, typename IsWrong>
std::vector<Transfer> wrong_transfers(const std::vector<CallPart>& parts, const Arrivals& arrivals,
                                      const IsWrong& is_wrong) {
  std::map<int, const CallPart*> senders;
  for (const CallPart& part : parts) {
    if (!part.call.sent.empty()) {
      senders[part.member] = &part;
    }
  }
  std::vector<Transfer> wrong;
  for (const CallPart& to : parts) {
    for (const Payload& arrived : arrivals(to)) {
      const auto [first, last] =
          arrived.peer == kEveryone ? std::pair(senders.begin(), senders.end()) : senders.equal_range(arrived.peer);
      for (auto from = first; from != last; ++from) {
        if (const Payload* sent = payload_for(*from->second, to.member); sent != nullptr && is_wrong(*sent, arrived)) {
          wrong.push_back({from->second, &to, sent, &arrived});
        }
      }
    }
  }
  return wrong;
}

// A flat buffer may stand for any shape.
bool sizes_differ(const Payload& sent, const Payload& expected) {
  const auto is_shaped = [](const Payload& payload) { return squeezed(payload.shape).size() > 1; };
  return sent.count != expected.count || (sent.shape != expected.shape && is_shaped(sent) && is_shaped(expected) &&
                                          squeezed(sent.shape) != squeezed(expected.shape));
}

std::string describe_size(const Payload& payload) {
  return payload.shape.size() > 1 ? report::describe_shape(payload.shape)
                                  : base::describe_count(payload.count, "element");
}

std::optional<CallFault> find_other_size(const std::vector<CallPart>& parts) {
  const auto expected = [](const CallPart& part) -> const auto& { return part.call.expected; };
  std::vector<Transfer> wrong = wrong_transfers(parts, expected, sizes_differ);
  if (wrong.empty()) {
    return std::nullopt;
  }
  const Transfer first = wrong.front();
  // Blames the ranks that are in the most mismatched transfers, and repeats until every such transfer has a culprit.
  std::vector<const CallPart*> culprits;
  while (!wrong.empty()) {
    std::map<const CallPart*, int> mismatches;
    int most = 0;
    for (const Transfer& transfer : wrong) {
      most = std::max(most, ++mismatches[transfer.from]);
      most = std::max(most, ++mismatches[transfer.to]);
    }
    std::erase_if(mismatches, [&](const auto& entry) { return entry.second < most; });
    std::erase_if(wrong, [&](const Transfer& t) { return mismatches.contains(t.from) || mismatches.contains(t.to); });
    std::ranges::transform(mismatches, std::back_inserter(culprits), [](const auto& entry) { return entry.first; });
  }
  return fault_of(
      report::Cause::kCollective, culprits,
      fmt::format("rank {} sends {} where rank {} expects {}, in {}", first.from->rank, describe_size(*first.sent),
                  first.to->rank, describe_size(*first.arrived), describe_call(first.to->call)));
}

const std::vector<Payload>& received_by(const CallPart& part) {
  static const std::vector<Payload> kNothing;
  return part.done && part.done->error.empty() ? part.done->received : kNothing;
}

std::optional<CallFault> find_wrong_payload(const std::vector<CallPart>& parts) {
  const std::vector<Transfer> wrong =
      wrong_transfers(parts, received_by, [](const Payload& sent, const Payload& arrived) {
        return sent.digest && arrived.digest && sent.digest != arrived.digest;
      });
  if (wrong.empty()) {
    return std::nullopt;
  }
  std::vector<const CallPart*> receivers;
  std::vector<const CallPart*> senders;
  std::vector<std::array<int, 2>> links;
  for (const Transfer& transfer : wrong) {
    receivers.push_back(transfer.to);
    senders.push_back(transfer.from);
    links.push_back({transfer.from->rank, transfer.to->rank});
  }
  CallFault fault =
      fault_of(report::Cause::kTransport, receivers,
               fmt::format("{} delivered other bytes to {} than {} sent", describe_call(wrong[0].to->call),
                           report::describe_ranks(ranks_of(receivers)), report::describe_ranks(ranks_of(senders))));
  if (links.size() == 1) {
    fault.finding.details.push_back(
        {"link",
         fmt::format("rank {} to rank {}; no other data of this call is known to be wrong", links[0][0], links[0][1])});
  }
  fault.finding.links = std::move(links);
  return fault;
}

std::optional<CallFault> find_wrong_reduction(const std::vector<CallPart>& parts) {
  const Call& call = parts[0].call;
  std::vector<const CallPart*> wrong;
  for (const CallPart& to : parts) {
    if (received_by(to).empty()) {
      continue;
    }
    const Payload& result = received_by(to)[0];
    std::vector<Sketch> terms;
    for (const CallPart& from : parts) {
      if (const Payload* term = payload_for(from, to.member); term != nullptr && term->sketch) {
        terms.push_back(*term->sketch);
      }
    }
    if (result.sketch && terms.size() == call.group.members.size() &&
        !may_be_reduction(call.reduction, terms, *result.sketch, result.count)) {
      wrong.push_back(&to);
    }
  }
  if (!wrong.empty()) {
    return fault_of(report::Cause::kTransport, wrong,
                    fmt::format("{} gave {} a result that is not the {} of the ranks' inputs", describe_call(call),
                                report::describe_ranks(ranks_of(wrong)), name_of(call.reduction)));
  }
  std::vector<const CallPart*> digested = pointers_to(parts);
  std::erase_if(digested,
                [](const CallPart* part) { return received_by(*part).empty() || !received_by(*part)[0].digest; });
  const Vote vote(digested, [](const CallPart* part) { return *received_by(*part)[0].digest; });
  if (call.operation != Operation::kAllReduce || vote.is_unanimous()) {
    return std::nullopt;
  }
  return fault_of(report::Cause::kTransport, vote.minority(),
                  fmt::format("{} gave {} other bytes than {}", describe_call(call),
                              report::describe_ranks(ranks_of(vote.groups.back())),
                              report::describe_ranks(ranks_of(vote.groups.front()))));
}

}  // namespace

std::string describe_call(const Call& call) {
  const std::string number =
      call.sequence < 0 ? "" : fmt::format(" #{}", static_cast<std::uint64_t>(call.sequence) + 1);
  const std::vector<int>& members = call.group.members;
  if (is_point_to_point(call.operation)) {
    return fmt::format("{}{} {} {} ({}{})", name_of(call.operation), number,
                       call.operation == Operation::kSend ? "to" : "from",
                       call.root == kEveryone ? "any rank" : report::describe_ranks({members[call.root]}), call.backend,
                       call.tag == 0 ? "" : fmt::format(", tag {}", call.tag));
  }
  // The default group is named "0", and its members go without saying.
  const bool lists_members = call.group.name != "0" && members.size() <= 8;
  return fmt::format("{}{} ({}, group of {})", name_of(call.operation), number, call.backend,
                     lists_members ? report::describe_ranks(members) : std::to_string(members.size()));
}

std::optional<CallFault> find_disagreement(const std::vector<CallPart>& parts) {
  std::optional<CallFault> fault = find_other_signature(parts);
  fault = fault ? fault : find_other_size(parts);
  if (fault) {
    add_sites(parts, true, fault->finding);
    // Ranks that are cleaning up after an exception are the ones that diverged, even if they are the majority.
    std::vector<const CallPart*> handling = pointers_to(parts);
    if (std::erase_if(handling, [](const CallPart* part) { return part->call.handling.empty(); }) > 0 &&
        !handling.empty()) {
      fault->finding.ranks = ranks_of(handling);
      fault->handling = RankError{.text = handling[0]->call.handling, .where = handling[0]->call.raised_at};
    }
  }
  return fault;
}

std::optional<CallFault> find_wrong_data(const std::vector<CallPart>& parts) {
  std::optional<CallFault> fault =
      parts[0].call.reduction == Reduction::kNone ? find_wrong_payload(parts) : find_wrong_reduction(parts);
  if (fault) {
    for (const CallPart& part : parts) {
      fault->time = std::max(*fault->time, part.done ? part.done->time : 0);
    }
    add_sites(parts, false, fault->finding);
    const bool strided = std::ranges::any_of(parts, [](const CallPart& part) { return part.call.strided; });
    fault->finding.details.push_back(
        {"advice", strided ? "a tensor of this call is not contiguous, which backends such as Gloo mishandle in "
                             "silence; pass tensor.contiguous()"
                           : "test the backend and each link with rankwise links"});
  }
  return fault;
}

std::optional<CallFault> find_other_history(const std::vector<CallPart>& parts) {
  const Vote vote(pointers_to(parts), [](const CallPart* part) { return part->call.history; });
  if (vote.is_unanimous()) {
    return std::nullopt;
  }
  return fault_of(report::Cause::kCollective, vote.minority(),
                  fmt::format("the ranks' calls disagreed before {}, further back than the logs reach",
                              describe_call(parts[0].call)));
}

std::optional<CallFault> find_imbalance(const std::vector<CallPart>& parts) {
  std::uint64_t sum = 0;
  for (const CallPart& part : parts) {
    if (!part.done || !part.done->balance) {
      return std::nullopt;
    }
    sum += *part.done->balance;
  }
  if (sum == 0 || parts.size() != parts[0].call.group.members.size()) {
    return std::nullopt;
  }
  const std::string summary = fmt::format(
      "a collective before {} delivered wrong data, further back than the logs reach", describe_call(parts[0].call));
  return CallFault{.finding = {.cause = report::Cause::kTransport, .summary = summary}, .time = parts[0].call.time};
}

}  // namespace rankwise::failure
