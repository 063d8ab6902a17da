#include "instep/hlo/indexing.h"

#include "instep/hlo/elementwise.h"
#include "instep/hlo/movement.h"

namespace instep::hlo {
namespace {

Type picked_type(Value x, Value indices) {
  require(is_integer(indices.dtype()) && indices.size(-1) <= x.rank(), "cannot index ", x.type(),
          " by ", indices.type());
  Type picked{x.dtype(), {indices.shape().begin(), indices.shape().end() - 1}};
  picked.shape.insert(picked.shape.end(), x.shape().begin() + indices.size(-1), x.shape().end());
  for (int64_t dim = 0; dim < indices.size(-1); ++dim) {
    require(x.size(dim) > 0 || indices.count() == 0, "cannot index ", x.type());
  }
  return picked;
}

}  // namespace

Value gather(Value x, Value indices) {
  const Type picked = picked_type(x, indices);
  if (element_count(picked.shape) == 0) return broadcast_to(scalar_like(x, 0), picked.shape);
  return x.builder().emit("stablehlo.gather", {x, indices}, {picked})[0];
}

Value scatter(Value x, Value indices, Value updates, const Combine& combine) {
  const Type picked = picked_type(x, indices);
  require(updates.type() == picked, "cannot scatter ", updates.type(), " for ", picked);
  if (updates.count() == 0) return x;
  Block region = combiner(x.builder(), x.dtype(), combine);
  const bool replaces = region.instructions.empty();
  const Value result = x.builder().emit("stablehlo.scatter", {x, indices, updates}, {x.type()}, {},
                                        {std::move(region)})[0];
  // XLA would start the sums from what is added to them later.
  return replaces ? result : x.builder().pin(result);
}

}  // namespace instep::hlo
