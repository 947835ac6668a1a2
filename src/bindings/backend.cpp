#include "runtime/backend/backend.hpp"

#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "runtime/backend/shm/handover.hpp"
#include "runtime/backend/shm_engine.hpp"
#include "runtime/backend/wire_engine.hpp"

namespace py = pybind11;
namespace comm = rankwise::comm;

namespace {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

/// Leaving waits for the group's threads, which may need Python's lock to free a tensor or to run a callback.
class PythonBackend final : public comm::Backend {
 public:
  using comm::Backend::Backend;

  ~PythonBackend() override {
    if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) {
      const py::gil_scoped_release release;
      leave();
    }
  }
};

/// Guarded by Python's lock.
std::vector<c10::weak_intrusive_ptr<PythonBackend>>& open_backends() {
  static std::vector<c10::weak_intrusive_ptr<PythonBackend>> backends;
  return backends;
}

template <typename Make>
BackendPtr open(const Make& make_engine, comm::Timeout timeout) {
  c10::intrusive_ptr<PythonBackend> backend;
  try {
    const py::gil_scoped_release release;
    backend = c10::make_intrusive<PythonBackend>(make_engine(), timeout);
  } catch (...) {
    std::rethrow_exception(comm::as_backend_error(std::current_exception()));
  }
  std::erase_if(open_backends(), [](const auto& each) { return each.expired(); });
  open_backends().emplace_back(backend);
  return backend;
}

BackendPtr in_shared_memory(const std::string& name, int rank, const std::vector<int>& ranks, comm::Timeout timeout) {
  return open([&] { return comm::make_shm_engine(name, {rank, ranks}, timeout); }, timeout);
}

BackendPtr over(const BackendPtr& backend, c10::Device device, const c10::intrusive_ptr<c10d::Store>& store, int rank,
                const std::vector<int>& ranks, comm::Timeout timeout) {
  return open([&] { return comm::make_wire_engine({backend, {rank, ranks}, device, store}); }, timeout);
}

void leave_all() {
  for (const auto& each : std::exchange(open_backends(), {})) {
    if (const auto backend = each.lock()) {
      const py::gil_scoped_release release;
      backend->leave();
    }
  }
}

}  // namespace

PYBIND11_MODULE(_comm, module) {
  module.def("host_identity", &rankwise::shm::host_identity);
  module.def("unique_name", &rankwise::shm::unique_name);
  module.def("in_shared_memory", torch::wrap_pybind_function(in_shared_memory));
  module.def("over", torch::wrap_pybind_function(over));
  module.def("leave_all", &leave_all);
}
