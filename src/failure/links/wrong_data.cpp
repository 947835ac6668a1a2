#include "failure/links/wrong_data.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "report/escape.hpp"

namespace rankwise::failure::trials {
namespace {

// A bad link explains a case unless the case has this many times the share of wrong elements that the link has.
constexpr double kBeyondLink = 8;
// It explains a few wrong elements in any case, because a collective may cross it in many messages.
constexpr double kFewWrong = 0.05;

// The links on which a case is wrong, if it is right on others.
std::set<Link> singled_out(const Case& which, const CaseResult& result) {
  const std::set<Link> wrong = result.wrong_links();
  // Strides are the business of a rank, and one element is too often right by chance.
  const bool can_tell = which.layout == Layout::kContiguous && which.size != Size::kTiny;
  const bool spares_some = std::ranges::any_of(result.tried, [&](const Link& link) { return !wrong.contains(link); });
  return can_tell && spares_some ? wrong : std::set<Link>{};
}

// Send/recv convicts a link. Collectives do when two kinds agree, since one alone may have misplaced a rank's block.
std::set<Link> find_bad_links(const Results& results) {
  std::map<Link, std::set<Operation>> witnesses;
  for (const auto& [which, result] : results.cases) {
    for (const Link& link : singled_out(which, result)) {
      witnesses[link].insert(std::min(which.operation, Operation::kAllToAll));
    }
  }
  std::set<Link> by_send;
  std::set<Link> by_collectives;
  for (const auto& [link, operations] : witnesses) {
    if (operations.contains(Operation::kSendRecv)) {
      by_send.insert(link);
    } else if (operations.size() > 1) {
      by_collectives.insert(link);
    }
  }
  const std::set<Link>& bad = by_send.empty() ? by_collectives : by_send;
  // A backend that errs now and then, anywhere, gets to every link in the end.
  const bool is_everywhere = static_cast<int>(bad.size()) == results.world * (results.world - 1);
  return is_everywhere ? std::set<Link>{} : bad;
}

double share_of(const Sighting& sighting) {
  return static_cast<double>(sighting.damage.wrong) / static_cast<double>(sighting.damage.elements);
}

bool is_backends(const Case& which, const CaseResult& result, const std::set<Link>& bad, double link_share) {
  if (bad.empty()) {
    return true;
  }
  return std::ranges::any_of(result.sightings, [&](const Sighting& sighting) {
    // A link does not reach memory that no data is sent to.
    if (sighting.damage.kind != Damage::Kind::kData) {
      return true;
    }
    if (sighting.has_link() && bad.contains(sighting.link())) {
      return false;
    }
    return which.operation == Operation::kSendRecv ||
           (which.size != Size::kTiny && share_of(sighting) > std::max(kBeyondLink * link_share, kFewWrong));
  });
}

report::Detail example(const Sighting& sighting, const Results& results) {
  const Damage& damage = sighting.damage;
  const Trial& trial = results.plan[sighting.trial];
  if (damage.kind == Damage::Kind::kEarly) {
    return {"example", fmt::format("rank {} left a barrier before rank {} had entered it", sighting.rank, trial.root)};
  }
  std::string what = damage.sender < 0 ? "of its result wrong" : fmt::format("from rank {} wrong", damage.sender);
  if (damage.kind != Damage::Kind::kData) {
    what = damage.kind == Damage::Kind::kInput ? "of its input changed" : "outside the tensor overwritten";
  }
  return {"example", fmt::format("{}: rank {} has {} of {} elements {}; element {} is {}, not {}",
                                 describe(trial, sighting.rank), sighting.rank, damage.wrong, damage.elements, what,
                                 damage.first, damage.actual, damage.expected)};
}

// Wrong data from another rank says the most.
report::Detail example(const std::set<Case>& cases, const Results& results) {
  const std::vector<Sighting>& sightings = results.cases.at(*cases.begin()).sightings;
  const auto sent = std::ranges::find_if(sightings, &Sighting::has_link);
  return example(sent != sightings.end() ? *sent : sightings.front(), results);
}

std::string names_of(const std::set<Case>& cases) {
  std::vector<std::string> names;
  for (const Case& which : cases) {
    if (names.empty() || names.back() != to_string(which.operation)) {
      names.emplace_back(to_string(which.operation));
    }
  }
  return fmt::to_string(fmt::join(names, ", "));
}

report::Finding link_finding(const std::set<Link>& bad, const Sighting& first, const std::set<Case>& folded,
                             const Results& results) {
  std::set<int> senders;
  std::set<int> receivers;
  for (const auto& [sender, receiver] : bad) {
    senders.insert(sender);
    receivers.insert(receiver);
  }
  // The receivers, as with --watch, unless the links have one rank in common.
  std::vector<int> ranks(receivers.begin(), receivers.end());
  std::vector<int> shared;
  std::ranges::copy_if(*bad.begin(), std::back_inserter(shared), [&](int rank) {
    return std::ranges::all_of(bad, [&](const Link& link) { return link[0] == rank || link[1] == rank; });
  });
  report::Finding finding{.cause = report::Cause::kTransport,
                          .ranks = shared.size() == 1 ? shared : ranks,
                          .links = {bad.begin(), bad.end()}};
  const auto place = [&](int rank) {
    const Identity& identity = results.journals[rank].identity;
    return fmt::format("rank {} ({}, {})", rank, report::one_line(identity.host), report::one_line(identity.device));
  };
  finding.summary = bad.size() == 1 ? fmt::format("the link from {} to {} delivers wrong data", place(*senders.begin()),
                                                  place(*receivers.begin()))
                                    : fmt::format("the links {} deliver wrong data", describe_links(bad));
  finding.details.push_back(example(first, results));
  std::set<Case> collectives = folded;
  std::erase_if(collectives, [](const Case& which) { return which.operation == Operation::kSendRecv; });
  if (!collectives.empty()) {
    finding.details.push_back({"crossed by", names_of(collectives)});
  }
  return finding;
}

report::Finding operation_finding(const std::set<Case>& cases, const Results& results) {
  const Operation operation = cases.begin()->operation;
  report::Finding finding{.cause = report::Cause::kTransport, .name = to_string(operation)};
  finding.summary = operation == Operation::kBarrier
                        ? fmt::format("{}'s barrier does not wait for all ranks", results.backend)
                        : fmt::format("{}'s {} is wrong for {}", results.backend, finding.name,
                                      fmt::join(describe_cases(cases, results), ", "));
  finding.details.push_back(example(cases, results));
  if (const auto links = singled_out(*cases.begin(), results.cases.at(*cases.begin())); !links.empty()) {
    finding.details.push_back(
        {"where", fmt::format("only from {}, where other operations are right", describe_links(links))});
    finding.links = {links.begin(), links.end()};
  }
  return finding;
}

report::Finding strides_finding(std::set<Case> cases, const Results& results) {
  const std::string names = names_of(cases);
  // A collective makes the more telling example.
  if (cases.rbegin()->operation != Operation::kSendRecv) {
    std::erase_if(cases, [](const Case& which) { return which.operation == Operation::kSendRecv; });
  }
  return {
      .cause = report::Cause::kTransport,
      .name = to_string(cases.begin()->operation),
      .summary = fmt::format("{} silently mishandles tensors that are not contiguous, in {}", results.backend, names),
      .details = {example(cases, results),
                  {"advice", "pass tensor.contiguous(), and receive into contiguous tensors"}}};
}

}  // namespace

WrongData judge_wrong_data(const Results& results) {
  WrongData verdict{.bad_links = find_bad_links(results)};
  const Sighting* first = nullptr;
  double link_share = 0;
  for (const auto& [which, result] : results.cases) {
    const std::set<Link> singled = singled_out(which, result);
    for (const Sighting& sighting : result.sightings) {
      if (singled.contains(sighting.link()) && verdict.bad_links.contains(sighting.link())) {
        first = first == nullptr ? &sighting : first;
        link_share = std::max(link_share, share_of(sighting));
      }
    }
  }

  std::set<Case> folded;
  std::map<Operation, std::set<Case>> by_operation;
  for (const auto& [which, result] : results.cases) {
    if (result.sightings.empty()) {
      continue;
    }
    if (is_backends(which, result, verdict.bad_links, link_share)) {
      verdict.of_backend.insert(which);
      by_operation[which.operation].insert(which);
    } else {
      folded.insert(which);
    }
  }
  if (first != nullptr) {
    verdict.findings.push_back(link_finding(verdict.bad_links, *first, folded, results));
  }
  std::set<Case> strided;
  for (const auto& [operation, cases] : by_operation) {
    if (std::ranges::any_of(cases, [](const Case& which) { return which.layout == Layout::kContiguous; })) {
      verdict.findings.push_back(operation_finding(cases, results));
    } else {
      strided.insert(cases.begin(), cases.end());
    }
  }
  if (!strided.empty()) {
    verdict.findings.push_back(strides_finding(strided, results));
  }
  return verdict;
}

}  // namespace rankwise::failure::trials
