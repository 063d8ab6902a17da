// x[indices] and x[indices] = values, where None stands for a whole dimension.

#include <algorithm>

#include "instep/lower/arrays.h"

namespace instep::lower {
namespace {

struct Selection {
  Selection(Value x, const Values& indices) {
    require(std::ssize(indices) <= x.rank(), "too many indices");
    Values parts;
    for (int64_t dim = 0; dim < std::ssize(indices); ++dim) {
      if (!indices[dim]) continue;
      order.push_back(dim);
      parts.push_back(checked(indices[dim], x.size(dim), /*from_end=*/true));
    }
    require(!parts.empty(), "no index");
    where = coordinates(parts);
    const int64_t index_rank = where.rank() - 1;
    arrangement = dim_range(0, index_rank + x.rank() - std::ssize(parts));
    // NumPy's rule: adjacent indices keep their place, and scattered ones come first.
    if (order.back() - order.front() + 1 == std::ssize(order)) {
      const auto rest = arrangement.begin() + index_rank;
      std::rotate(arrangement.begin(), rest, rest + order.front());
    }
    for (const int64_t dim : other_dims(x.rank(), order)) order.push_back(dim);
  }

  Value of(Value x) const { return transpose(gather(transpose(x, order), where), arrangement); }

  // Brings the indexed dimensions of `x` to the front, for `where` to pick from.
  Dims order;
  Value where;
  // Takes what is picked to the order that the user sees.
  Dims arrangement;
};

Value get_items(Value x, const Values& indices) { return Selection(x, indices).of(x); }

// x[mask] = values, where the values are the same for each true element. Its size does not depend
// on how many those are.
Value set_masked(Value x, int64_t dim, Value mask, Value values, bool accumulate) {
  const int64_t end = dim + mask.rank();
  require(mask.rank() > 0 && pick(x.shape(), dim_range(dim, end)) == mask.shape(), "a wrong mask");
  while (values.rank() > x.rank() - end) {
    require(values.size(0) == 1, "a value for each true element");
    values = reshape(values, {values.shape().begin() + 1, values.shape().end()});
  }
  values = broadcast_to(values, x.shape());
  return select(broadcast_in_dim(mask, x.shape(), dim_range(dim, end)),
                accumulate ? x + values : values, x);
}

Value set_items(Value x, const Values& indices, Value values, bool accumulate) {
  require_same_dtype({x, values});
  const auto is_given = [](Value index) { return static_cast<bool>(index); };
  const auto first = std::ranges::find_if(indices, is_given);
  if (std::ranges::count_if(indices, is_given) == 1 && first->dtype() == DType::kBool) {
    return set_masked(x, first - indices.begin(), *first, values, accumulate);
  }
  const Selection selection(x, indices);
  values = broadcast_to(values, selection.of(x).shape());
  values = transpose(values, inverse(selection.arrangement));
  return transpose(
      scatter(transpose(x, selection.order), selection.where, values, accumulate ? add : replace),
      inverse(selection.order));
}

INSTEP_LOWER("index.Tensor", get_items);
INSTEP_LOWER("_index_put_impl_", set_items);

}  // namespace
}  // namespace instep::lower
