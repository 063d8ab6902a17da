#include "instep/pjrt/compile_options.h"

#include "instep/pjrt/protobuf.h"

namespace instep::pjrt {
namespace {

// xla.OptionOverrideProto
struct Override {
  std::string operator()(const std::string& value) const { return field(1, value); }
  std::string operator()(bool value) const { return field(2, value ? 1 : 0); }
  std::string operator()(int64_t value) const { return field(3, value); }
};

// xla.DeviceAssignmentProto, for one partition or for one replica.
std::string assignment_of(const std::vector<int64_t>& devices, int64_t partitions) {
  const int64_t replicas = std::ssize(devices) / partitions;
  std::string proto = field(1, replicas) + field(2, partitions);
  for (int64_t partition = 0; partition < partitions; ++partition) {
    std::string ids;
    for (int64_t i = 0; i < replicas; ++i) ids += field(1, devices[partition * replicas + i]);
    proto += field(3, ids);
  }
  return proto;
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
  constexpr int kPropagatesToParameters = 18;
  constexpr int kUseShardy = 19;
  std::string build = field(kDeviceOrdinal, -1) + field(kNumReplicas, replicas) +
                      field(kNumPartitions, partitions) +
                      field(kUseSpmdPartitioning, partitions > 1 || uses_shardy ? 1 : 0);
  if (!devices.empty()) build += field(kDeviceAssignment, assignment_of(devices, partitions));
  if (divides_parameters) build += field(kPropagatesToParameters, 1);
  if (uses_shardy) build += field(kUseShardy, 1);
  std::string proto = field(kBuildOptions, build);
  if (is_portable) proto += field(kIsPortable, 1);
  for (const auto& [name, value] : flags) {
    proto += field(kEnvOptionOverrides, field(1, name) + field(2, std::visit(Override{}, value)));
  }
  return proto;
}

}  // namespace instep::pjrt
