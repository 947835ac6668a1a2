#include "rankwise/comm.hpp"
#include "runtime/backend/backend.hpp"
#include "runtime/backend/wire_engine.hpp"

namespace rankwise {

Group ordered(Group backend, c10::Device device, std::chrono::milliseconds timeout) {
  TORCH_CHECK_VALUE(backend, "ordered: the backend is null");
  TORCH_CHECK_VALUE(device.is_cpu() || device.has_index(), "ordered: the device needs an index, got ", device);
  auto members = comm::Members::all(backend->getRank(), backend->getSize());
  return c10::make_intrusive<comm::Backend>(comm::make_wire_engine({std::move(backend), std::move(members), device}),
                                            timeout);
}

}  // namespace rankwise
