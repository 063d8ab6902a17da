#include "instep/hlo/sort.h"

#include "instep/hlo/elementwise.h"

namespace instep::hlo {

Values sort(const Values& arrays, int64_t dim, bool descending) {
  require(!arrays.empty() && dim >= 0 && dim < arrays[0].rank(), "nothing to sort along ", dim);
  std::vector<Type> pairs;
  for (const Value array : arrays) {
    require(array.shape() == arrays[0].shape(), "cannot sort ", array.type(), " by ",
            arrays[0].type());
    pairs.insert(pairs.end(), 2, {.dtype = array.dtype()});
  }
  if (arrays[0].count() == 0) return arrays;
  Builder& builder = arrays[0].builder();
  const auto order = [&](const Values& pair) {
    const Value low = pair[descending ? 1 : 0];
    const Value high = pair[descending ? 0 : 1];
    return Values{(low < high) | (is_nan(high) & ~is_nan(low))};
  };
  return builder.emit("stablehlo.sort", arrays, types_of(arrays),
                      {{"dimension", dim}, {"descending", int64_t{descending}}},
                      {builder.region(pairs, order)});
}

}  // namespace instep::hlo
