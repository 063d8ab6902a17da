#include "instep/hlo/sort.h"

namespace instep::hlo {

Values sort(const Values& arrays, int64_t dim, const Combine& comes_before) {
  require(!arrays.empty() && dim >= 0 && dim < arrays[0].rank(), "nothing to sort along ", dim);
  std::vector<Type> pairs;
  for (const Value array : arrays) {
    require(array.shape() == arrays[0].shape(), "cannot sort ", array.type(), " by ",
            arrays[0].type());
    pairs.insert(pairs.end(), 2, {.dtype = array.dtype()});
  }
  if (arrays[0].count() == 0) return arrays;
  Builder& builder = arrays[0].builder();
  const auto order = [&](const Values& pair) { return Values{comes_before(pair[0], pair[1])}; };
  return builder.emit("stablehlo.sort", arrays, types_of(arrays),
                      "dimension = " + i64_attribute(dim) + ", is_stable = true",
                      {builder.region(pairs, order)});
}

}  // namespace instep::hlo
