#include "instep/hlo/collectives.h"

#include "instep/hlo/syntax.h"

namespace instep::hlo {
namespace {

// Partitions meet by channel. With one for all, those of different programs meet too.
std::string_view channel_of(const DeviceGroups& groups) {
  return groups.are_replicas ? ""
                             : "channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>, ";
}

int64_t group_size(const DeviceGroups& groups) { return std::ssize(groups.lists.at(0)); }

std::string over(const DeviceGroups& groups) {
  std::vector<int64_t> members;
  for (const auto& group : groups.lists) {
    require(std::ssize(group) == group_size(groups), "groups differ in size");
    members.insert(members.end(), group.begin(), group.end());
  }
  return text(channel_of(groups),
              "replica_groups = ", matrix_attribute(members, group_size(groups)));
}

// For the ops that would otherwise take the numbers in their groups for replicas'.
std::string over_devices(const DeviceGroups& groups) {
  return over(groups) + (groups.are_replicas ? "" : ", use_global_device_ids");
}

Type divided(Type type, int64_t dim, int64_t parts) {
  require(pick(type.shape, {dim})[0] % parts == 0, "dimension ", dim, " of ", type,
          " does not divide by ", parts);
  type.shape[dim] /= parts;
  return type;
}

Type multiplied(Type type, int64_t dim, int64_t parts) {
  type.shape[dim] = pick(type.shape, {dim})[0] * parts;
  return type;
}

}  // namespace

Value all_reduce(Value x, const DeviceGroups& groups, const Combine& combine) {
  return x.builder().emit("stablehlo.all_reduce", {x}, {x.type()}, verbatim(over_devices(groups)),
                          {combiner(x.builder(), x.dtype(), combine)})[0];
}

Value all_gather(Value x, int64_t dim, const DeviceGroups& groups) {
  return x.builder().emit(
      "stablehlo.all_gather", {x}, {multiplied(x.type(), dim, group_size(groups))},
      verbatim(text(over_devices(groups), ", all_gather_dim = ", i64_attribute(dim))))[0];
}

Value reduce_scatter(Value x, int64_t dim, const DeviceGroups& groups, const Combine& combine) {
  return x.builder().emit(
      "stablehlo.reduce_scatter", {x}, {divided(x.type(), dim, group_size(groups))},
      verbatim(text(over_devices(groups), ", scatter_dimension = ", i64_attribute(dim))),
      {combiner(x.builder(), x.dtype(), combine)})[0];
}

Value all_to_all(Value x, int64_t split_dim, int64_t concat_dim, const DeviceGroups& groups) {
  const int64_t parts = group_size(groups);
  return x.builder().emit(
      "stablehlo.all_to_all", {x},
      {multiplied(divided(x.type(), split_dim, parts), concat_dim, parts)},
      verbatim(text(over(groups), ", split_dimension = ", i64_attribute(split_dim),
                    ", concat_dimension = ", i64_attribute(concat_dim),
                    ", split_count = ", i64_attribute(parts))))[0];
}

Value collective_permute(Value x, const std::vector<int64_t>& pairs, const DeviceGroups& groups) {
  std::vector<int64_t> devices;
  for (const auto& group : groups.lists) {
    for (const int64_t rank : pairs) devices.push_back(group.at(rank));
  }
  return x.builder().emit("stablehlo.collective_permute", {x}, {x.type()},
                          verbatim(text(channel_of(groups), "source_target_pairs = ",
                                        matrix_attribute(devices, 2))))[0];
}

}  // namespace instep::hlo
