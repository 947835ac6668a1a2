#include "trace/sketch.hpp"

namespace rankwise {

bool may_be_reduction(Reduction /*reduction*/, std::span<const Sketch> /*terms*/, const Sketch& /*result*/,
                      std::int64_t /*count*/) {
  return true;
}

}  // namespace rankwise
