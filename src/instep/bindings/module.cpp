#include "instep/bindings/bindings.h"
#include "instep/device/registration.h"

PYBIND11_MODULE(_C, module) {
  module.attr("version") = INSTEP_VERSION;
  module.def("install_python_host", instep::bindings::install_python_host);
  module.def("register_other_forms", instep::device::register_other_forms);
  // An exception in an atexit function does not change the exit status.
  module.def("fail_at_exit", [] { Py_AtExit([] { std::_Exit(1); }); });
  instep::bindings::bind_device(module);
  instep::bindings::bind_signals(module);
  instep::bindings::bind_collectives(module);
  instep::bindings::bind_tensor_parallelism(module);
  instep::bindings::bind_context_parallelism(module);
  instep::bindings::bind_sharded_state(module);
  instep::bindings::bind_spmd(module);
  instep::bindings::bind_topology(module);
  instep::bindings::bind_rehearsal(module);
}
