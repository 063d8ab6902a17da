#include "instep/collective/native.h"

#include <algorithm>

#include "instep/collective/tiling.h"
#include "instep/lower/lowering.h"

namespace instep::collective {
namespace {

using namespace lower;

// The other devices are grouped at will: they take no part, and their own programs say otherwise.
std::vector<Group> partition_around(const Group& group, int64_t devices) {
  std::vector<Group> groups{group};
  for (const int64_t other : other_dims(devices, group)) {
    if (groups.back().size() == group.size()) groups.emplace_back();
    groups.back().push_back(other);
  }
  return groups;
}

Combine combine_for(Reduce op) {
  return [op](Value a, Value b) {
    switch (op) {
      case Reduce::kProduct:
        return a * b;
      case Reduce::kMin:
        return minimum(a, b);
      case Reduce::kMax:
        return maximum(a, b);
      case Reduce::kAnd:
        return a & b;
      case Reduce::kOr:
        return a | b;
      case Reduce::kXor:
        return a ^ b;
      default:
        return a + b;
    }
  };
}

// XLA's runtimes have no bitwise reductions, and their minimum and maximum drop NaN. A TPU's
// reduce_scatter of 64-bit integers can only add.
bool runtime_can_reduce(const Collective& collective, DType dtype) {
  const Reduce op = collective.op;
  if (collective.splits() && is_integer(dtype) && byte_size(dtype) == 8) return op == Reduce::kSum;
  if (op == Reduce::kMin || op == Reduce::kMax) return is_integer(dtype);
  return op <= Reduce::kProduct && dtype != DType::kBool;
}

Value row(Value stacked, int64_t rank) {
  return reshape(slice_dim(stacked, 0, rank, rank + 1),
                 Shape(stacked.shape().begin() + 1, stacked.shape().end()));
}

Value reduce_natively(const Collective& collective, Value x, const DeviceGroups& groups) {
  const Combine combine = combine_for(collective.op);
  const int64_t size = std::ssize(collective.group);
  Value result;
  if (runtime_can_reduce(collective, x.dtype())) {
    // float16 has too little range for a sum that a mean would bring back into it.
    const bool stays_narrow = x.dtype() == DType::kBF16 && !context().target().widens_reductions;
    const Value sent = stays_narrow ? x : widened(x);
    result = collective.splits() ? reduce_scatter(sent, collective.split_dim, groups, combine)
                                 : all_reduce(sent, groups, combine);
  } else {
    const Value one = unsqueeze(x, 0);
    const Value stacked = collective.splits() ? all_to_all(one, collective.split_dim + 1, 0, groups)
                                              : all_gather(one, 0, groups);
    result = row(stacked, 0);
    for (int64_t rank = 1; rank < size; ++rank) result = combine(result, row(stacked, rank));
  }
  if (collective.op == Reduce::kMean) {
    result = widened(result);
    result = result / context().seal(full_like(result, static_cast<double>(size)));
  }
  return convert(result, x.dtype());
}

Value fetch_natively(const Collective& collective, Value x, Value rank,
                     const DeviceGroups& groups) {
  const std::vector<int64_t>& sources = collective.route;
  const auto is_rank = [&](int64_t which) {
    return equal(rank, integer_constant(context(), rank.dtype(), which));
  };
  if (collective.is_broadcast()) {
    // A broadcast, as a sum of bit patterns, which keeps -0.0 and NaN.
    const int64_t width = byte_size(x.dtype());
    const Value bits = bitcast(x, width == 1   ? DType::kU8
                                  : width == 2 ? DType::kU16
                                  : width == 4 ? DType::kU32
                                               : DType::kU64);
    return bitcast(
        all_reduce(select(is_rank(sources[0]), bits, 0), groups, combine_for(Reduce::kSum)),
        x.dtype());
  }
  std::vector<int64_t> pairs;
  for (int64_t target = 0; target < std::ssize(sources); ++target) {
    if (sources[target] >= 0) pairs.insert(pairs.end(), {sources[target], target});
  }
  // Every device takes part in a collective_permute.
  if (!pairs.empty() && (groups.are_replicas || groups.lists.size() == 1)) {
    return collective_permute(x, pairs, groups);
  }
  // Zeros, but XLA cannot see that, so it keeps the gather even on a rank that takes nothing.
  const Value stacked = all_gather(unsqueeze(x, 0), 0, groups);
  Value fetched = select(is_rank(-1), row(stacked, 0), 0);
  for (size_t i = 0; i < pairs.size(); i += 2) {
    fetched = select(is_rank(pairs[i + 1]), row(stacked, pairs[i]), fetched);
  }
  return fetched;
}

}  // namespace

std::optional<DeviceGroups> native_groups(const Collective& collective, int64_t devices) {
  const Group& party = collective.party;
  if (auto tiles = party.empty() ? std::nullopt
                                 : tile(places_in(party, collective.group), std::ssize(party)))
    return DeviceGroups{.lists = *std::move(tiles), .are_replicas = true};
  if (collective.kind == Kind::kExchange || devices % std::ssize(collective.group) != 0)
    return std::nullopt;
  return DeviceGroups{.lists = partition_around(collective.group, devices)};
}

Value native_collective(const Collective& collective, Value x, Value rank,
                        const DeviceGroups& groups) {
  const Type output = collective.output_type(x.type());
  if (x.count() == 0) return reshape(x, output.shape);
  if (collective.reduces()) return reduce_natively(collective, x, groups);
  if (collective.kind == Kind::kAllToAll)
    return all_to_all(x, collective.split_dim, collective.join_dim, groups);
  if (collective.kind == Kind::kAllGather)
    return all_gather(x.rank() == 0 ? flatten(x) : x, collective.join_dim, groups);
  return fetch_natively(collective, x, rank, groups);
}

}  // namespace instep::collective
