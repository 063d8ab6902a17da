#include "instep/pjrt/topology.h"

#include <algorithm>

#include "instep/bindings/bindings.h"
#include "instep/target/target.h"

namespace instep::bindings {
namespace {

namespace py = pybind11;
using pjrt::Topology;

Topology describe_devices(const std::string& library, const std::string& name,
                          const pjrt::ClientOptions& options) {
  const pjrt::Plugin& plugin = pjrt::Plugin::load(library);
  try {
    return {plugin, name, options};
  } catch (const pjrt::Error& error) {
    throw py::value_error(error.what());
  }
}

// `scratch` is given for a partitioned program, as a folder that the compiler may make.
auto compile(const Topology& topology, const std::string& platform, std::string stablehlo,
             int party_size, const std::optional<std::string>& scratch,
             decltype(pjrt::CompileOptions::flags) flags) {
  const target::Target& target = target::of_accelerator(platform);
  const auto devices = static_cast<int64_t>(topology.device_count());
  pjrt::CompileOptions options =
      scratch ? target.partitioner_options(hlo::dim_range(0, devices))
              : target.compile_options(party_size > 0, std::max(party_size, 1));
  options.flags.merge(flags);
  if (scratch) pjrt::OptimizedProgram::dump_to(*scratch, options);
  const pjrt::Cost cost = topology.compile(std::move(stablehlo), options);
  std::vector<std::tuple<std::string, int64_t, int64_t, std::optional<size_t>>> collectives;
  if (scratch) {
    for (const auto& each : pjrt::OptimizedProgram(*scratch).collectives())
      collectives.emplace_back(each.kind, each.group_size, each.bytes, graph::call_at(each.origin));
  }
  return std::tuple(cost.arguments, cost.outputs, cost.donated, cost.temporaries, cost.code,
                    collectives);
}

}  // namespace

void bind_topology(py::module_& module) {
  py::class_<Topology>(module, "Topology")
      .def(py::init(&describe_devices))
      .def("device_count", &Topology::device_count)
      .def("device_kind", &Topology::device_kind)
      .def("device_memory", &Topology::device_memory)
      .def("compile", compile);
}

}  // namespace instep::bindings
