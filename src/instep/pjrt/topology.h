#pragma once

#include <cstdint>
#include <string>

#include "instep/pjrt/client.h"

namespace instep::pjrt {

// What one run of a program takes on each of its devices. Sizes are in bytes, with padding.
struct Cost {
  int64_t arguments;
  int64_t outputs;
  // Of the outputs, those that take over an argument's memory.
  int64_t donated;
  int64_t temporaries;
  int64_t code;
};

// Devices that need not exist, such as "v5e:2x4". A plugin can compile for them with no client.
class Topology {
 public:
  Topology(const Plugin& plugin, const std::string& name, const ClientOptions& options);

  size_t device_count() const { return devices_.size(); }
  std::string device_kind() const;
  // The bytes that programs may use on each device.
  int64_t device_memory() const;

  Cost compile(std::string stablehlo, const CompileOptions& options) const;

 private:
  const Plugin& plugin() const { return *description_.get_deleter().plugin; }

  Handle<PJRT_TopologyDescription> description_;
  std::span<PJRT_DeviceDescription* const> devices_;
};

}  // namespace instep::pjrt
