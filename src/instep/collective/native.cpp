#include "instep/collective/native.h"

#include <algorithm>

#include "instep/hlo/collectives.h"
#include "instep/lower/lowering.h"

namespace instep::collective {
namespace {

using namespace lower;

// The other devices are grouped at will: they take no part, and their own programs say otherwise.
DeviceGroups partition_around(const Group& group, int64_t devices) {
  DeviceGroups groups{group};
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

// XLA's runtimes have no bitwise reductions, and their minimum and maximum drop NaN.
bool runtime_can_reduce(Reduce op, DType dtype) {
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
  if (runtime_can_reduce(collective.op, x.dtype())) {
    result = collective.splits() ? reduce_scatter(widened(x), collective.split_dim, groups, combine)
                                 : all_reduce(widened(x), groups, combine);
  } else {
    const Value one = unsqueeze(x, 0);
    const Value stacked = collective.splits() ? all_to_all(one, collective.split_dim + 1, 0, groups)
                                              : all_gather(one, 0, groups);
    result = row(stacked, 0);
    for (int64_t rank = 1; rank < size; ++rank) result = combine(result, row(stacked, rank));
  }
  if (collective.op == Reduce::kMean)
    result = result / context().seal(full_like(result, static_cast<double>(size)));
  return convert(result, x.dtype());
}

// `x` or zeros. XLA cannot see which, so it keeps the ops that made `x`, and their order.
Value kept_if(bool keep, Value x) {
  return select(context().seal(constant(context(), DType::kF32, keep ? 1 : 0)) > 0, x, 0);
}

Value fetch_natively(const Collective& collective, Value x, const DeviceGroups& groups,
                     int64_t rank) {
  const std::vector<int64_t>& sources = collective.route;
  if (collective.is_broadcast()) {
    // A broadcast, as a sum of bit patterns, which keeps -0.0 and NaN.
    const int64_t width = byte_size(x.dtype());
    const Value bits = bitcast(x, width == 1   ? DType::kU8
                                  : width == 2 ? DType::kU16
                                  : width == 4 ? DType::kU32
                                               : DType::kU64);
    return bitcast(all_reduce(kept_if(rank == sources[0], bits), groups, combine_for(Reduce::kSum)),
                   x.dtype());
  }
  std::vector<int64_t> pairs;
  bool is_permutation = groups.size() == 1;  // Every device takes part in a collective_permute.
  for (size_t target = 0; target < sources.size(); ++target) {
    if (sources[target] < 0) continue;
    is_permutation &= std::ranges::count(sources, sources[target]) == 1;
    pairs.insert(pairs.end(), {collective.group[sources[target]], collective.group[target]});
  }
  if (is_permutation && !pairs.empty()) return collective_permute(x, pairs);
  const Value stacked = all_gather(unsqueeze(x, 0), 0, groups);
  return kept_if(sources[rank] >= 0, row(stacked, std::max<int64_t>(sources[rank], 0)));
}

}  // namespace

bool has_native_form(const Collective& collective, int64_t devices) {
  return devices > 0 && collective.kind != Kind::kExchange &&
         devices % std::ssize(collective.group) == 0;
}

Value native_collective(const Collective& collective, Value x, int64_t ordinal, int64_t devices) {
  const Type output = collective.output_type(x.type());
  if (x.count() == 0) return reshape(x, output.shape);
  const DeviceGroups groups = partition_around(collective.group, devices);
  if (collective.reduces()) return reduce_natively(collective, x, groups);
  if (collective.kind == Kind::kAllToAll)
    return all_to_all(x, collective.split_dim, collective.join_dim, groups);
  if (collective.kind == Kind::kAllGather)
    return all_gather(x.rank() == 0 ? flatten(x) : x, collective.join_dim, groups);
  return fetch_natively(collective, x, groups,
                        std::ranges::find(collective.group, ordinal) - collective.group.begin());
}

}  // namespace instep::collective
