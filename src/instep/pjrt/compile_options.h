#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

namespace instep::pjrt {

struct CompileOptions {
  int replicas = 1;
  int partitions = 1;
  // Each replica's or each partition's device, by its id. Empty leaves the choice to the plugin.
  std::vector<int64_t> devices;
  // Whether it runs alone, on any one device.
  bool is_portable = false;
  bool uses_shardy = false;
  // Whether shardings may propagate to the parameters that have none.
  bool divides_parameters = false;
  // XLA's debug options, by name.
  std::map<std::string, std::variant<bool, int64_t, std::string>> flags;

  // As an xla.CompileOptionsProto.
  std::string serialize() const;
};

}  // namespace instep::pjrt
