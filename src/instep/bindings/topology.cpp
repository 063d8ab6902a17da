#include "instep/pjrt/topology.h"

#include "instep/bindings/bindings.h"
#include "instep/target/target.h"

namespace instep::bindings {
namespace {

namespace py = pybind11;
using pjrt::Topology;

Topology tpu_topology(const std::string& library, const std::string& name) {
  const pjrt::Plugin& plugin = pjrt::Plugin::load(library);
  pjrt::ClientOptions options;
  // A real v4 chip joins its two cores into one device. Later ones need not be told.
  if (name.starts_with("v4:")) options["chip_config_name"] = "megacore";
  try {
    return {plugin, name, options};
  } catch (const pjrt::Error& error) {
    throw py::value_error(error.what());
  }
}

}  // namespace

void bind_topology(py::module_& module) {
  py::class_<Topology>(module, "Topology")
      .def(py::init(&tpu_topology))
      .def("describe",
           [](const Topology& topology) {
             return std::tuple(topology.device_count(), topology.device_kind(),
                               topology.device_memory());
           })
      .def("compile", [](const Topology& topology, std::string stablehlo, bool is_joint) {
        const auto replicas = static_cast<int>(topology.device_count());
        const pjrt::Cost cost = topology.compile(std::move(stablehlo),
                                                 target::tpu().compile_options(is_joint, replicas));
        return std::tuple(cost.arguments, cost.outputs, cost.donated, cost.temporaries, cost.code,
                          cost.flops);
      });
}

}  // namespace instep::bindings
