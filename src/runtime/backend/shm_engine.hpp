#pragma once

#include <string_view>

#include "runtime/backend/engine.hpp"

namespace rankwise::comm {

/// Every member must call it with the same `name`, which no other group that is being made may have.
std::shared_ptr<Engine> make_shm_engine(std::string_view name, Members members, Timeout timeout);

}  // namespace rankwise::comm
