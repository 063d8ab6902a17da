#include "instep/hlo/reduction.h"

#include <limits>

#include "instep/hlo/elementwise.h"
#include "instep/hlo/movement.h"

namespace instep::hlo {

Block combiner(Builder& builder, DType dtype, const Combine& combine) {
  const Type scalar{.dtype = dtype};
  return builder.region({scalar, scalar},
                        [&](const Values& pair) { return Values{combine(pair[0], pair[1])}; });
}

Values reduce(const Values& inputs, const Values& initial, const Dims& dims,
              const Builder::Body& body) {
  require(!inputs.empty() && inputs.size() == initial.size(), "each input needs an initial value");
  const Shape shape = pick(inputs[0].shape(), other_dims(inputs[0].rank(), dims));
  std::vector<Type> results;
  for (size_t i = 0; i < inputs.size(); ++i) {
    require(inputs[i].shape() == inputs[0].shape() &&
                initial[i].type() == Type{.dtype = inputs[i].dtype()},
            "cannot reduce ", inputs[i].type(), " from ", initial[i].type());
    results.push_back({inputs[i].dtype(), shape});
  }
  Values operands = inputs;
  operands.insert(operands.end(), initial.begin(), initial.end());
  Values scalars = initial;
  scalars.insert(scalars.end(), initial.begin(), initial.end());
  Builder& builder = inputs[0].builder();
  return builder.emit("stablehlo.reduce", operands, results, {{"dimensions", dims}},
                      {builder.region(types_of(scalars), body)});
}

Value reduce(Value x, Value initial, const Dims& dims, const Combine& combine) {
  if (dims.empty()) return x;
  return reduce(Values{x}, Values{initial}, dims,
                [&](const Values& pair) { return Values{combine(pair[0], pair[1])}; })[0];
}

Value reduce_sum(Value x, const Dims& dims) {
  return reduce(x, scalar_like(x, 0), dims, [](Value a, Value b) { return a + b; });
}

Value reduce_product(Value x, const Dims& dims) {
  return reduce(x, scalar_like(x, 1), dims, [](Value a, Value b) { return a * b; });
}

namespace {

Value extreme(Value x, Value initial, const Dims& dims, const Combine& combine) {
  const Value found = x.builder().pin(reduce(x, initial, dims, combine));
  if (!x.builder().is_partitioned() || !is_float(x.dtype())) return found;
  // A maximum or minimum among devices may drop a NaN.
  return select(reduce_max(is_nan(x), dims), std::numeric_limits<double>::quiet_NaN(), found);
}

}  // namespace

Value reduce_max(Value x, const Dims& dims) {
  return extreme(x, lowest(x.builder(), x.dtype()), dims, maximum);
}

Value reduce_min(Value x, const Dims& dims) {
  return extreme(x, highest(x.builder(), x.dtype()), dims, minimum);
}

Value keep_dims(Value reduced, const Dims& dims) {
  const int64_t rank = reduced.rank() + std::ssize(dims);
  const Dims kept = other_dims(rank, dims);
  Shape shape(rank, 1);
  for (int64_t i = 0; i < reduced.rank(); ++i) shape[kept[i]] = reduced.size(i);
  return reshape(reduced, shape);
}

}  // namespace instep::hlo
