#include "instep/pjrt/optimized_program.h"

#include <algorithm>
#include <fstream>
#include <functional>
#include <map>
#include <numeric>

#include "instep/base/text.h"
#include "instep/pjrt/protobuf.h"

namespace instep::pjrt {
namespace {

using Sizes = std::vector<int64_t>;

// The fields of XLA's hlo.proto and xla_data.proto, by message.
enum ModuleField : uint8_t { kComputations = 3, kParameterShardings = 14 };
enum ComputationField : uint8_t { kInstructions = 2 };
enum InstructionField : uint8_t {
  kOpcode = 2,
  kShape = 3,
  kMetadata = 7,
  kId = 35,
  kOperandIds = 36,
  kReplicaGroups = 49,
  kDeviceList = 87,
  kIotaDeviceList = 92,
};
enum MetadataField : uint8_t { kOpName = 2 };
enum ShapeField : uint8_t { kElementType = 2, kDimensions = 3 };
enum DeviceListField : uint8_t { kGroups = 1, kIotaGroups = 2 };
enum GroupField : uint8_t { kMembers = 1, kIotaGroupSize = 2 };
enum ShardingField : uint8_t { kGrid = 3, kDevices = 4, kIotaSizes = 9, kIotaOrder = 10 };

int64_t product_of(const Sizes& sizes) {
  return std::reduce(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

// 0, 1, 2 and so on in those sizes, transposed.
Sizes transposed_iota(const Sizes& sizes, const Sizes& order) {
  Sizes values{0};
  for (const int64_t dim : order) {
    const int64_t stride = product_of({sizes.begin() + dim + 1, sizes.end()});
    Sizes finer;
    for (const int64_t start : values) {
      for (int64_t i = 0; i < sizes[dim]; ++i) finer.push_back(start + i * stride);
    }
    values = std::move(finer);
  }
  return values;
}

int64_t bytes_of(const Message& shape) {
  // By xla.PrimitiveType. The later ones take a byte at most.
  static const Sizes kWidths{0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 0, 0, 8, 2, 0, 16};
  const int64_t type = shape.integer(kElementType);
  return (type < std::ssize(kWidths) ? kWidths[type] : 1) * product_of(shape.integers(kDimensions));
}

int64_t group_size_of(const Message& op) {
  const Message list = op.message(kDeviceList);
  return std::max({std::ssize(op.message(kReplicaGroups).integers(kMembers)),
                   std::ssize(list.message(kGroups).integers(kMembers)),
                   list.message(kIotaGroups).integer(kIotaGroupSize),
                   op.message(kIotaDeviceList).integer(kIotaGroupSize)});
}

// Empty for any other op.
std::string collective_kind(std::string_view opcode) {
  if (opcode.ends_with("-start")) opcode.remove_suffix(std::string_view("-start").size());
  static const std::map<std::string_view, std::string> kKinds{
      {"all-gather", "all_gather"},         {"all-reduce", "all_reduce"},
      {"all-to-all", "all_to_all"},         {"collective-permute", "permute"},
      {"reduce-scatter", "reduce_scatter"}, {"collective-broadcast", "broadcast"}};
  const auto found = kKinds.find(opcode);
  return found == kKinds.end() ? "" : found->second;
}

// By id. Some versions put the computation's id in the upper half.
using Ops = std::map<uint32_t, Message>;

// An op that the compiler has made from others may have no location, so those of the ops that lead
// to it follow.
std::string origin_of(const Ops& ops, const Message* op) {
  constexpr int kMostOps = 8;
  std::string origin;
  for (int i = 0; op && i < kMostOps; ++i) {
    origin += text(op->message(kMetadata).bytes(kOpName), "\n");
    const Sizes operands = op->integers(kOperandIds);
    op = operands.empty() ? nullptr : &ops.at(static_cast<uint32_t>(operands[0]));
  }
  return origin;
}

void add_collectives(const Message& computation, std::vector<OptimizedProgram::Collective>& found) {
  Ops ops;
  for (Message& op : computation.messages(kInstructions)) {
    const auto id = static_cast<uint32_t>(op.integer(kId));
    ops.emplace(id, std::move(op));
  }
  for (const auto& [id, op] : ops) {
    const std::string kind = collective_kind(op.bytes(kOpcode));
    if (kind.empty()) continue;
    const int64_t group = kind == "permute" ? 2 : group_size_of(op);
    const Sizes operands = op.integers(kOperandIds);
    // An all_to_all may have an operand for each member.
    const bool is_merged = operands.size() > 1 && kind != "all_to_all";
    for (size_t i = 0; i < operands.size(); ++i) {
      const Message& operand = ops.at(static_cast<uint32_t>(operands[i]));
      // What is gathered may come from far away, and what is summed does not.
      const Message* cause = is_merged && kind != "all_gather" ? &operand : &op;
      if (i == 0 || is_merged) found.push_back({kind, group, 0, origin_of(ops, cause)});
      found.back().bytes += bytes_of(operand.message(kShape)) * (kind == "all_gather" ? group : 1);
    }
  }
}

}  // namespace

OptimizedProgram::OptimizedProgram(const Plugin& plugin, PJRT_Executable* executable) {
  PJRT_Program program{.struct_size = PJRT_Program_STRUCT_SIZE};
  // The first call gives the size.
  INSTEP_PJRT(plugin, Executable_OptimizedProgram, .executable = executable, .program = &program);
  module_.resize(program.code_size);
  program.code = module_.data();
  INSTEP_PJRT(plugin, Executable_OptimizedProgram, .executable = executable, .program = &program);
  if (std::string_view(program.format, program.format_size) == "hlo_with_config")
    module_ = std::string(Message(module_).bytes(1));
}

void OptimizedProgram::dump_to(const std::filesystem::path& folder, CompileOptions& options) {
  options.flags["xla_dump_to"] = folder.string();
  options.flags["xla_dump_hlo_as_proto"] = true;
}

OptimizedProgram::OptimizedProgram(const std::filesystem::path& folder) {
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    if (!file.path().string().ends_with("after_optimizations.hlo.pb")) continue;
    const std::string proto = text(std::ifstream(file.path(), std::ios::binary).rdbuf());
    module_ = Message(proto).bytes(1);
  }
  std::filesystem::remove_all(folder);
  if (module_.empty())
    throw Error(PJRT_Error_Code_UNIMPLEMENTED, "The compiler does not say what it has made.");
}

std::vector<OptimizedProgram::Tiles> OptimizedProgram::parameter_tiles() const {
  std::vector<Tiles> found;
  for (const Message& sharding : Message(module_).messages(kParameterShardings)) {
    Tiles& tiles = found.emplace_back(Tiles{sharding.integers(kGrid), sharding.integers(kDevices)});
    if (!tiles.grid.empty() && tiles.devices.empty())
      tiles.devices = transposed_iota(sharding.integers(kIotaSizes), sharding.integers(kIotaOrder));
  }
  return found;
}

std::vector<OptimizedProgram::Collective> OptimizedProgram::collectives() const {
  std::vector<Collective> found;
  for (const Message& computation : Message(module_).messages(kComputations))
    add_collectives(computation, found);
  return found;
}

}  // namespace instep::pjrt
