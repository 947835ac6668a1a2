#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

namespace rankwise::comm {

/// Why a rank gave up a call. Ranks are numbered within the group.
struct Excuse {
  int rank = 0;
  int peer = 0;
  bool late = false;  ///< The peer did not answer in time. Otherwise its connection was lost.
};

/// Leaves `own` in the store, gives the other ranks a moment to do so too, and follows the excuses from rank to rank.
/// Returns the last, whose peer is where the trouble began; or `own` if there is no store or it does not answer.
Excuse last_excuse(const c10::intrusive_ptr<c10d::Store>& store, Excuse own);

}  // namespace rankwise::comm
