#include "instep/pjrt/compile_options.h"

namespace instep::pjrt {
namespace {

// No package ships XLA's .proto files, and a handful of fields does not repay a protobuf runtime.
std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7U) bytes += static_cast<char>(value | 0x80U);
  return bytes + static_cast<char>(value);
}

std::string field(uint64_t number, int64_t value) {
  return varint(number << 3U) + varint(static_cast<uint64_t>(value));
}

std::string field(uint64_t number, const std::string& bytes) {
  return varint(number << 3U | 2U) + varint(bytes.size()) + bytes;
}

// xla.OptionOverrideProto
struct Override {
  std::string operator()(const std::string& value) const { return field(1, value); }
  std::string operator()(bool value) const { return field(2, value ? 1 : 0); }
  std::string operator()(int64_t value) const { return field(3, value); }
};

// xla.DeviceAssignmentProto, for one partition.
std::string assignment_of(const std::vector<int64_t>& devices) {
  std::string ids;
  for (const int64_t id : devices) ids += field(1, id);
  return field(1, std::ssize(devices)) + field(2, 1) + field(3, ids);
}

}  // namespace

std::string CompileOptions::serialize() const {
  constexpr int kBuildOptions = 3;
  constexpr int kIsPortable = 4;
  constexpr int kEnvOptionOverrides = 7;
  constexpr int kDeviceOrdinal = 1;
  constexpr int kNumReplicas = 4;
  constexpr int kNumPartitions = 5;
  constexpr int kUseSpmdPartitioning = 6;
  constexpr int kDeviceAssignment = 9;
  std::string build = field(kDeviceOrdinal, -1) + field(kNumReplicas, replicas) +
                      field(kNumPartitions, partitions) +
                      field(kUseSpmdPartitioning, partitions > 1 ? 1 : 0);
  if (!devices.empty()) build += field(kDeviceAssignment, assignment_of(devices));
  std::string proto = field(kBuildOptions, build);
  if (is_portable) proto += field(kIsPortable, 1);
  for (const auto& [name, value] : flags) {
    proto += field(kEnvOptionOverrides, field(1, name) + field(2, std::visit(Override{}, value)));
  }
  return proto;
}

}  // namespace instep::pjrt
