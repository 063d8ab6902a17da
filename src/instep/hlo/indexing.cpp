#include "instep/hlo/indexing.h"

#include <algorithm>

#include "instep/hlo/elementwise.h"
#include "instep/hlo/movement.h"

namespace instep::hlo {
namespace {

struct Indexing {
  Indexing(Value x, Value indices) : indexed(dim_range(0, indices.size(-1))) {
    require(is_integer(indices.dtype()) && indices.size(-1) <= x.rank(), "cannot index ", x.type(),
            " by ", indices.type());
    picked = {x.dtype(), {indices.shape().begin(), indices.shape().end() - 1}};
    picked.shape.insert(picked.shape.end(), x.shape().begin() + indices.size(-1), x.shape().end());
    window = dim_range(indices.rank() - 1, picked.rank());
    for (const int64_t dim : indexed) {
      require(x.size(dim) > 0 || indices.count() == 0, "cannot index ", x.type());
    }
  }

  Dims indexed;
  Type picked;
  Dims window;
};

}  // namespace

Value gather(Value x, Value indices) {
  const Indexing indexing(x, indices);
  if (element_count(indexing.picked.shape) == 0) {
    return broadcast_to(scalar_like(x, 0), indexing.picked.shape);
  }
  Shape sizes = x.shape();
  std::fill_n(sizes.begin(), indexing.indexed.size(), 1);
  return x.builder().emit(
      "stablehlo.gather", {x, indices}, {indexing.picked},
      text("dimension_numbers = #stablehlo.gather<offset_dims = [", join(indexing.window),
           "], collapsed_slice_dims = [", join(indexing.indexed), "], start_index_map = [",
           join(indexing.indexed), "], index_vector_dim = ", indices.rank() - 1,
           ">, slice_sizes = ", array_attribute(sizes)))[0];
}

Value scatter(Value x, Value indices, Value updates, const Combine& combine) {
  const Indexing indexing(x, indices);
  require(updates.type() == indexing.picked, "cannot scatter ", updates.type(), " for ",
          indexing.picked);
  if (updates.count() == 0) return x;
  return x.builder().emit(
      "stablehlo.scatter", {x, indices, updates}, {x.type()},
      text("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [",
           join(indexing.window), "], inserted_window_dims = [", join(indexing.indexed),
           "], scatter_dims_to_operand_dims = [", join(indexing.indexed),
           "], index_vector_dim = ", indices.rank() - 1, ">"),
      {combiner(x.builder(), x.dtype(), combine)})[0];
}

}  // namespace instep::hlo
