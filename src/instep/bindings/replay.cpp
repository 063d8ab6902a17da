#include "instep/bindings/bindings.h"
#include "instep/device/capture.h"

namespace instep::bindings {

namespace py = pybind11;
using device::Capture;
using device::Tape;
using Tensors = Tape::Tensors;

void bind_replay(py::module_& module) {
  py::class_<Tape>(module, "Tape")
      .def("fits", torch::wrap_pybind_function([](const Tape& tape, const Tensors& arguments) {
             return tape.fits(arguments);
           }))
      .def("replay", unlocked([](const Tape& tape, const Tensors& arguments) {
             return tape.replay(arguments);
           }))
      .def("repeats", &Tape::repeats);
  py::class_<Capture>(module, "Capture")
      .def(py::init<const Tensors&, const Tensors&>())
      .def("stop", unlocked([](Capture& capture) { capture.stop(); }))
      .def("has_backward", &Capture::has_backward)
      .def("has_strays", &Capture::has_strays)
      .def("finish", &Capture::finish)
      .def("obstacle", &Capture::obstacle);
}

}  // namespace instep::bindings
