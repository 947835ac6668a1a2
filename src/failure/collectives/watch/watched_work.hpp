#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

namespace rankwise::failure {

class Flight;

/// A Work that does all that `work` does, and ends `flights` once the program learns that it is over.
c10::intrusive_ptr<c10d::Work> watched(c10::intrusive_ptr<c10d::Work> work,
                                       const std::vector<std::shared_ptr<Flight>>& flights);

/// A backend starts none of the calls that this thread makes on a group between its startCoalescing and its
/// endCoalescing, whose Work stands for them all. The dispatcher sees neither, so their callers must tell.
void begin_batch(std::int64_t group);
c10::intrusive_ptr<c10d::Work> end_batch(std::int64_t group, c10::intrusive_ptr<c10d::Work> work);

/// False if this thread has no batch open on the group.
bool join_batch(std::int64_t group, const std::shared_ptr<Flight>& flight);

}  // namespace rankwise::failure
