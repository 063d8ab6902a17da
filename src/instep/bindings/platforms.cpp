#include <pybind11/functional.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "instep/bindings/bindings.h"
#include "instep/device/device.h"
#include "instep/pjrt/key_value_store.h"
#include "instep/runtime/plugin_engine.h"

namespace instep::bindings {
namespace {

namespace py = pybind11;
using device::Device;

void span_processes(runtime::Platform& platform, const c10::intrusive_ptr<c10d::Store>& store,
                    int ordinal, int size, int local_ordinal, double timeout_seconds) {
  platform.store = std::make_shared<pjrt::KeyValueStore>(
      pjrt::KeyValueStore{.try_get = [store](const std::string& key) -> std::optional<std::string> {
                            if (!store->check({key})) return std::nullopt;
                            return store->get_to_str(key);
                          },
                          .put = [store](const std::string& key,
                                         const std::string& value) { store->set(key, value); }});
  platform.ordinal = ordinal;
  platform.size = size;
  platform.local_ordinal = local_ordinal;
  platform.timeout_seconds = timeout_seconds;
}

// None until the device has started on a plugin.
py::object describe_client() {
  const Device* device = Device::find(-1);
  const runtime::PluginEngine* engine = device && !forked() ? device->plugin_engine() : nullptr;
  if (!engine) return py::none();
  const pjrt::Client& client = engine->client();
  const pjrt::Plugin& plugin = client.plugin();
  std::vector<std::pair<std::string, std::string>> devices;
  for (PJRT_Device* each : client.devices()) {
    const pjrt::DeviceDescription about = client.describe(each);
    devices.emplace_back(about.kind, about.summary);
  }
  using namespace py::literals;
  return py::dict(
      "platform"_a = client.platform(), "version"_a = client.platform_version(),
      "plugin"_a = plugin.path(), "joins_processes"_a = !engine->target().calls_transport,
      "devices"_a = devices, "memory_limit"_a = device->memory().limit,
      "pjrt"_a = text(plugin.version().major_version, ".", plugin.version().minor_version),
      "stablehlo"_a = instep::join(plugin.version_of("stablehlo_current_version"), "."));
}

}  // namespace

void bind_platforms(py::module_& module) {
  py::class_<runtime::Platform>(module, "Platform")
      .def(py::init([](std::string path, pjrt::ClientOptions options, int spmd_devices) {
        return runtime::Platform{.plugin_path = std::move(path),
                                 .options = std::move(options),
                                 .spmd_devices = spmd_devices};
      }))
      .def_readwrite("cpu_plugin_path", &runtime::Platform::cpu_plugin_path)
      .def("span_processes", span_processes);
  module.def("initialize",
             py::overload_cast<std::function<runtime::Platform()>>(device::initialize));
  module.def("team", unlocked([](int size, const runtime::Platform& platform) {
               std::vector<int> indices;
               for (const Device* member : Device::team(size, platform)) {
                 indices.push_back(member->id().index());
               }
               return indices;
             }));
  module.def("describe_client", torch::wrap_pybind_function(describe_client));
}

}  // namespace instep::bindings
