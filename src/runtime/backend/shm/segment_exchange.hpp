#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "runtime/backend/shm/segment.hpp"

// How the ranks of a new group come to map one segment.
namespace rankwise::runtime {

/// Equal for two processes exactly when `share_segment` can join them: one kernel, network namespace and user.
std::string host_identity();

std::string unique_name();

/// Rank 0 creates the group's segment and passes its descriptor to the others, over an abstract socket derived from
/// `name`. Each side accepts only processes of its own user. Every member must call it.
std::shared_ptr<Segment> share_segment(std::string_view name, const Members& members, Timeout timeout);

}  // namespace rankwise::runtime
