#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "runtime/backend/shm/members.hpp"
#include "runtime/backend/shm/segment.hpp"

namespace rankwise::shm {

/// Equal for two processes exactly when `share_segment` can join them: one kernel, network namespace and user.
std::string host_identity();

/// A name that no other group has.
std::string unique_name();

/// Rank 0 creates the group's segment and passes its descriptor to the others, over a socket that is called `name` and
/// has no file. Each side deals only with processes of its own user. Every member must call it.
std::shared_ptr<Segment> share_segment(std::string_view name, const Members& members, Timeout timeout);

}  // namespace rankwise::shm
