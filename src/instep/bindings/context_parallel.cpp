#include "instep/bindings/bindings.h"
#include "instep/parallel/context/tokens.h"

namespace instep::bindings {

void bind_context_parallelism(pybind11::module_& module) {
  using parallel::TokenShare;
  pybind11::class_<TokenShare>(module, "TokenShare")
      .def_static("of", unlocked(&TokenShare::of))
      .def("take",
           unlocked([](const TokenShare& self, const at::Tensor& x) { return self.take(x); }))
      .def("show",
           unlocked([](const TokenShare& self, const at::Tensor& x) { return self.show(x); }));
  module.def("divided_by_tokens", unlocked(parallel::divided_by_tokens));
}

}  // namespace instep::bindings
