#include "instep/bindings/bindings.h"

PYBIND11_MODULE(_C, module) {
  module.attr("version") = INSTEP_VERSION;
  module.def("install_python_host", instep::bindings::install_python_host);
  // An exception in an atexit function does not change the exit status.
  module.def("fail_at_exit", [] { Py_AtExit([] { std::_Exit(1); }); });
  instep::bindings::bind_device(module);
  instep::bindings::bind_collectives(module);
  instep::bindings::bind_tensor_parallelism(module);
  instep::bindings::bind_sharded_state(module);
}
