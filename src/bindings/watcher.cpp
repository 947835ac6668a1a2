#include <fmt/format.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include "failure/collectives/watch/watch.hpp"
#include "failure/collectives/watch/watched_work.hpp"
#include "failure/collectives/watch/weak_tensor.hpp"

namespace py = pybind11;

namespace rankwise::failure {
namespace {

std::string text_of(py::handle text) {
  // File names need not be UTF-8.
  return py::reinterpret_steal<py::bytes>(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace"));
}

/// Implements failure::Interpreter with the functions of rankwise._failure.call_context. Each method takes the GIL.
class Python {
 public:
  explicit Python(py::object context) : context_(std::move(context)) {}

  CallSite call_site() {
    // A backend's thread has no Python frames, and taking the GIL could deadlock with a thread that waits for the
    // backend.
    if (Py_IsInitialized() == 0 || (PyGILState_GetThisThreadState() == nullptr && !is_in_backward())) {
      return {};
    }
    const py::gil_scoped_acquire gil;
    CallSite call_site{.site =
                           site_in(py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame())))};
    if (call_site.site.empty()) {
      call_site.site = site_in(context_.attr("caller_of_backward")());
    }
    py::object type;
    py::object error;
    py::object traceback;
    PyErr_GetExcInfo(&type.ptr(), &error.ptr(), &traceback.ptr());
    if (error && !error.is_none()) {
      const py::tuple words = context_.attr("describe_exception")(error);
      call_site.handling = text_of(words[0]);
      call_site.raised_at = text_of(words[1]);
    }
    return call_site;
  }

  std::optional<Membership> membership(std::int64_t id) const {
    if (Py_IsInitialized() == 0) {
      return std::nullopt;
    }
    const py::gil_scoped_acquire gil;
    const py::object found = context_.attr("membership")(id);
    if (found.is_none()) {
      return std::nullopt;
    }
    return Membership{.owner = {.rank = found.attr("rank").cast<int>(),
                                .world = found.attr("world").cast<int>(),
                                .job = text_of(found.attr("job"))},
                      .group = {.name = text_of(found.attr("name")),
                                .epoch = found.attr("epoch").cast<int>(),
                                .members = found.attr("members").cast<std::vector<int>>()},
                      .backends = found.attr("backends").cast<std::map<std::string, std::string>>()};
  }

  bool is_listing() const {
    if (Py_IsInitialized() == 0 || PyGILState_GetThisThreadState() == nullptr) {
      return false;
    }
    const py::gil_scoped_acquire gil;
    const py::handle frame = reinterpret_cast<PyObject*>(PyEval_GetFrame());
    return frame && context_.attr("is_listing")(frame).cast<bool>();
  }

 private:
  // The stack is walked in C++, since Python code for every frame of every call would cost more than all the rest.
  std::string site_in(py::object held) {
    while (held && !held.is_none()) {
      auto* frame = reinterpret_cast<PyFrameObject*>(held.ptr());
      const auto code = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
      const auto* fields = reinterpret_cast<PyCodeObject*>(code.ptr());
      if (const py::object path = own_path(fields->co_filename); !path.is_none()) {
        return fmt::format("{}:{} in {}", text_of(path), PyFrame_GetLineNumber(frame), text_of(fields->co_name));
      }
      held = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
    }
    return "";
  }

  py::object own_path(py::handle file) {
    constexpr size_t kMostFiles = 4096;  // Generated code can have a new name each time.
    if (PyObject* known = PyDict_GetItem(paths_.ptr(), file.ptr())) {
      return py::reinterpret_borrow<py::object>(known);
    }
    if (paths_.size() >= kMostFiles) {
      paths_.clear();
    }
    py::object path = context_.attr("own_path")(file);
    paths_[file] = path;
    return path;
  }

  py::object context_;
  py::dict paths_;
};

void watch(const std::filesystem::path& folder, bool data, py::object context) {
  auto* python = new Python(std::move(context));  // Never freed, since its destructor would run after Python's end.
  watch_calls(folder, data,
              {.call_site = [python] { return python->call_site(); },
               .membership = [python](std::int64_t id) { return python->membership(id); },
               .is_listing = [python] { return python->is_listing(); }});
}

struct Pause {};

}  // namespace
}  // namespace rankwise::failure

PYBIND11_MODULE(_watcher, module) {
  using namespace rankwise::failure;
  module.def("watch", &watch);
  module.def("is_capturing", [](const at::Tensor& data) { return is_capturing(data.device()); });
  module.def("is_capturing", [](at::Device device) { return is_capturing(device); });
  module.def("note_capture", &note_capture);
  module.def("note_device_wait", &note_device_wait);
  module.def("begin_batch", &begin_batch);
  module.def("end_batch", [](std::int64_t group, c10d::Work* work) {
    return end_batch(group, c10::intrusive_ptr<c10d::Work>::unsafe_reclaim_from_nonowning(work));
  });
  py::class_<Pause>(module, "RaceDetectionPause")
      .def(py::init<>())
      .def("__enter__", [](const Pause& /*self*/) { pause_race_detection(); })
      .def("__exit__", [](const Pause& /*self*/, const py::args& /*error*/) { resume_race_detection(); });
}
