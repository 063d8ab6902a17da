#include "instep/graph/marks.h"

#include <unordered_map>
#include <utility>

#include "instep/hlo/movement.h"

namespace instep::graph {
namespace {

FragmentPtr make_mark(const hlo::Type& from, const hlo::Type& to, Mark mark) {
  hlo::Builder builder;
  const hlo::Value x = builder.parameter(from);
  Fragment fragment{.op = "instep::mark_sharding",
                    .parameters = {{Parameter::Kind::kArray, from}},
                    .results = {to},
                    .mark = mark};
  // The other two have no meaning on one device, so partitioning gives them their ops.
  fragment.function = builder.finish({mark.kind == Mark::Kind::kDivide ? reshape(x, to.shape) : x});
  return intern(std::move(fragment));
}

ValuePtr append_mark(Trace& trace, const ValuePtr& value, const hlo::Type& to, Mark mark,
                     Line line) {
  constexpr size_t kMostKept = 4096;
  thread_local std::unordered_map<Key, FragmentPtr, KeyHash> known;
  if (known.size() > kMostKept) known.clear();
  Key key{reinterpret_cast<int64_t>(mark.sharding), reinterpret_cast<int64_t>(mark.mesh),
          static_cast<int64_t>(mark.kind), static_cast<int64_t>(to.dtype), to.rank()};
  for (const hlo::Type* type : {&to, &std::as_const(value->type)})
    key.insert(key.end(), type->shape.begin(), type->shape.end());
  FragmentPtr& fragment = known[std::move(key)];
  if (!fragment) fragment = make_mark(value->type, to, mark);
  Lineage lineage = value->lineage;
  if (mark.kind == Mark::Kind::kFromManual) {
    common_mesh(lineage.manual_mesh, mark.mesh);
  } else {
    require_markable(*value);
  }
  lineage.manual_mesh = mark.kind == Mark::Kind::kToManual ? mark.mesh : nullptr;
  return trace.append(fragment, std::span(&value, 1), {}, line, lineage)[0];
}

}  // namespace

void require_markable(const Value& value) {
  TORCH_CHECK_VALUE(!value.lineage.manual_mesh,
                    "Manually sharded values cannot be marked, or written to a tensor that is. "
                    "Call disable_manual_sharding on them first.");
}

ValuePtr marked(Trace& trace, const ValuePtr& value, const hlo::Type& type,
                const hlo::Sharding* sharding, Line line) {
  ValuePtr result = append_mark(trace, value, type, {sharding, Mark::Kind::kDivide}, line);
  result->mark = sharding;
  trace.overwrite(value, result);
  return result;
}

ValuePtr as_manual_parts(Trace& trace, const ValuePtr& whole, const hlo::Sharding* sharding,
                         const hlo::DeviceMesh* mesh, Line line) {
  return append_mark(trace, whole, sharding->part(whole->type),
                     {sharding, Mark::Kind::kToManual, mesh}, line);
}

ValuePtr as_whole(Trace& trace, const ValuePtr& parts, const hlo::Type& whole,
                  const hlo::Sharding* sharding, const hlo::DeviceMesh* mesh, Line line) {
  return append_mark(trace, parts, whole, {sharding, Mark::Kind::kFromManual, mesh}, line);
}

}  // namespace instep::graph
