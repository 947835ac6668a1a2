#pragma once

#include "runtime/backend/wire.hpp"

namespace rankwise::comm {

/// The engine over another backend, which only moves bytes. A reduction is an all-to-all and then the tree, computed
/// here, so its bits are those of shared memory. Each collective begins with an exchange of the ranks' calls.
std::shared_ptr<Engine> make_wire_engine(Wire::Setup setup);

}  // namespace rankwise::comm
