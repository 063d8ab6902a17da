#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>

namespace instep::pjrt {

struct CompileOptions {
  int replicas = 1;
  int partitions = 1;
  // XLA's debug options, by name.
  std::map<std::string, std::variant<bool, int64_t, std::string>> flags;

  // As an xla.CompileOptionsProto.
  std::string serialize() const;
};

}  // namespace instep::pjrt
