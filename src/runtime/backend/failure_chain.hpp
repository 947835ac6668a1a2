#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

// Finds the rank that failed first, on backends that know only which connection broke.
namespace rankwise::runtime {

/// Records which peer made a rank fail a call. Ranks are numbered within the group.
struct FailureLink {
  int rank = 0;
  int peer = 0;
  bool timed_out = false;  ///< Otherwise the connection to the peer was lost.
};

/// Writes `own` to the store, waits briefly for the other ranks' links, and follows them from rank to rank. Returns the
/// last link, whose peer is the culprit; or `own` if there is no store or it does not answer.
FailureLink follow_failure_chain(const c10::intrusive_ptr<c10d::Store>& store, FailureLink own);

}  // namespace rankwise::runtime
