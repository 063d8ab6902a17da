#include "instep/pjrt/topology.h"

#include "instep/base/text.h"

namespace instep::pjrt {

Topology::Topology(const Plugin& plugin, const std::string& name, const ClientOptions& options) {
  const std::vector<PJRT_NamedValue> values = named_values(options);
  description_ =
      own(plugin, INSTEP_PJRT(plugin, TopologyDescription_Create, .topology_name = name.data(),
                              .topology_name_size = name.size(), .create_options = values.data(),
                              .num_options = values.size())
                      .topology);
  const auto found = INSTEP_PJRT(plugin, TopologyDescription_GetDeviceDescriptions,
                                 .topology = description_.get());
  devices_ = {found.descriptions, found.num_descriptions};
  if (devices_.empty()) throw Error(PJRT_Error_Code_INVALID_ARGUMENT, name + " has no devices.");
}

std::string Topology::device_kind() const {
  const auto kind =
      INSTEP_PJRT(plugin(), DeviceDescription_Kind, .device_description = devices_[0]);
  return {kind.device_kind, kind.device_kind_size};
}

int64_t Topology::device_memory() const {
  const auto* limit = find_attribute(plugin(), devices_[0], "device_memory_bytes_limit");
  if (!limit) {
    throw Error(PJRT_Error_Code_UNIMPLEMENTED,
                text(plugin().path(), " does not say how much memory a device has. Upgrade it."));
  }
  return limit->int64_value;
}

Cost Topology::compile(std::string stablehlo, const CompileOptions& options) const {
  const PJRT_Program program = mlir_program(stablehlo);
  const std::string proto = options.serialize();
  const auto executable = own(
      plugin(), INSTEP_PJRT(plugin(), Compile, .topology = description_.get(), .program = &program,
                            .compile_options = proto.data(), .compile_options_size = proto.size())
                    .executable);
  const auto memory =
      INSTEP_PJRT(plugin(), Executable_GetCompiledMemoryStats, .executable = executable.get());
  return {.arguments = memory.argument_size_in_bytes,
          .outputs = memory.output_size_in_bytes,
          .donated = memory.alias_size_in_bytes,
          .temporaries = memory.temp_size_in_bytes,
          .code = memory.generated_code_size_in_bytes};
}

}  // namespace instep::pjrt
