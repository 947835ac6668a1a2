#include "runtime/backend/backend.hpp"

#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "runtime/backend/backend_transport.hpp"
#include "runtime/backend/shm/segment_exchange.hpp"

namespace py = pybind11;
namespace runtime = rankwise::runtime;

namespace {

using BackendPtr = c10::intrusive_ptr<c10d::Backend>;

/// Releases the GIL while it leaves, since the group's threads may need it to free a tensor or to run a callback.
class PythonBackend final : public runtime::Backend {
 public:
  using runtime::Backend::Backend;

  ~PythonBackend() override {
    if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) {
      const py::gil_scoped_release release;
      leave();
    }
  }
};

/// Guarded by the GIL.
std::vector<c10::weak_intrusive_ptr<PythonBackend>>& open_backends() {
  static std::vector<c10::weak_intrusive_ptr<PythonBackend>> backends;
  return backends;
}

template <typename Make>
BackendPtr open(const Make& make_engine, runtime::Timeout timeout) {
  c10::intrusive_ptr<PythonBackend> backend;
  try {
    const py::gil_scoped_release release;
    backend = c10::make_intrusive<PythonBackend>(make_engine(), timeout);
  } catch (...) {
    std::rethrow_exception(runtime::as_backend_error(std::current_exception()));
  }
  std::erase_if(open_backends(), [](const auto& each) { return each.expired(); });
  open_backends().emplace_back(backend);
  return backend;
}

BackendPtr in_shared_memory(const std::string& name, int rank, const std::vector<int>& ranks,
                            runtime::Timeout timeout) {
  return open([&] { return runtime::make_shm_engine(name, {rank, ranks}, timeout); }, timeout);
}

BackendPtr over(const BackendPtr& backend, c10::Device device, const c10::intrusive_ptr<c10d::Store>& store, int rank,
                const std::vector<int>& ranks, runtime::Timeout timeout) {
  return open([&] { return runtime::make_transport_engine({backend, {rank, ranks}, device, store}); }, timeout);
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
  module.def("host_identity", &runtime::host_identity);
  module.def("unique_name", &runtime::unique_name);
  module.def("in_shared_memory", torch::wrap_pybind_function(in_shared_memory));
  module.def("over", torch::wrap_pybind_function(over));
  module.def("leave_all", &leave_all);
}
