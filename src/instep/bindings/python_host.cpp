#include <algorithm>
#include <map>

#include "instep/base/host.h"
#include "instep/base/text.h"
#include "instep/bindings/bindings.h"

namespace instep::bindings {
namespace {

namespace py = pybind11;

class PythonHost final : public Host {
 public:
  PythonHost(std::vector<std::string> libraries, py::function activity)
      : libraries_(std::move(libraries)),
        activity_(std::move(activity)),
        main_thread_(py::module_::import("threading")
                         .attr("main_thread")()
                         .attr("ident")
                         .cast<unsigned long>()),
        current_frames_(py::module_::import("sys").attr("_current_frames")) {}

  Line user_line() override {
    if (!Py_IsInitialized()) return unknown_line();
    const py::gil_scoped_acquire lock;
    auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    if (const Line line = first_user_line(frame)) return line;
    // Autograd's own thread has no frames. The line that called backward() is the one to name.
    if (const Line line = first_user_line(current_frames_().attr("get")(main_thread_))) return line;
    return unknown_line();
  }

  Activity activity() override {
    if (!Py_IsInitialized()) return {};
    const py::gil_scoped_acquire lock;
    auto [name, cure] = activity_().cast<std::pair<std::string, std::string>>();
    return {.name = std::move(name), .cure = std::move(cure)};
  }

  void wait(const std::function<bool()>& done) override {
    if (!Py_IsInitialized()) return Host::wait(done);
    std::optional<py::gil_scoped_release> unlocked;
    if (PyGILState_Check() != 0) unlocked.emplace();
    while (!done()) {
      if (PyThread_get_thread_ident() != main_thread_) continue;
      const py::gil_scoped_acquire lock;
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    }
  }

 private:
  struct File {
    // Holding the name keeps its address from being given to another.
    py::object name;
    bool is_users = false;
    std::map<int, Line> lines;
  };

  Line first_user_line(py::object frame) {
    while (frame && !frame.is_none()) {
      auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
      const auto code =
          py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw)));
      File& file = file_named(reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename);
      if (file.is_users) {
        const int number = PyFrame_GetLineNumber(raw);
        Line& line = file.lines[number];
        if (!line) line = intern_line(text(printable(file.name), ":", number));
        return line;
      }
      frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
    }
    return nullptr;
  }

  static std::string printable(const py::object& name) {
    return name.attr("encode")("utf-8", "backslashreplace").cast<std::string>();
  }

  File& file_named(PyObject* name) {
    const auto [entry, is_new] = files_.try_emplace(name);
    File& file = entry->second;
    if (is_new) {
      file.name = py::reinterpret_borrow<py::object>(name);
      const std::string path = printable(file.name);
      file.is_users = std::ranges::none_of(
          libraries_, [&](const std::string& folder) { return path.starts_with(folder); });
    }
    return file;
  }

  std::vector<std::string> libraries_;
  py::function activity_;
  unsigned long main_thread_;
  py::object current_frames_;
  // Guarded by the interpreter's lock.
  std::map<PyObject*, File> files_;
};

}  // namespace

void install_python_host(std::vector<std::string> libraries, py::function activity) {
  set_host(*new PythonHost(std::move(libraries), std::move(activity)));
}

}  // namespace instep::bindings
