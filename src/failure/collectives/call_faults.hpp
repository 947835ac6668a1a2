#pragma once

#include "failure/blame/rank_status.hpp"
#include "failure/collectives/calls.hpp"

// Checks the ranks' parts of one call against each other.
namespace rankwise::failure {

/// One rank's part in a collective or a message.
struct CallPart {
  int rank = 0;    ///< Global.
  int member = 0;  ///< Within the group.
  Call call{};
  std::optional<Completion> done{};
};

/// "all_reduce #7 (gloo, group of 4)", or "recv #2 from rank 3 (gloo, tag 5)". Calls are numbered from 1.
std::string describe_call(const Call& call);

/// A `collective` fault if the parts of one collective, or a send and its receive, do not fit together. The minority is
/// blamed, or in a tie every rank.
std::optional<CallFault> find_disagreement(const std::vector<CallPart>& parts);

/// A `transport` fault if completed parts that fit together received other data than was sent.
std::optional<CallFault> find_wrong_data(const std::vector<CallPart>& parts);

/// A `collective` fault if the ranks of one group made different calls before this one.
std::optional<CallFault> find_other_history(const std::vector<CallPart>& parts);

/// A `transport` fault if what the whole group has received up to this collective is not what it has sent.
std::optional<CallFault> find_imbalance(const std::vector<CallPart>& parts);

}  // namespace rankwise::failure
