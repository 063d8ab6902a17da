#pragma once

#include <functional>

#include "instep/hlo/builder.h"

namespace instep::hlo {

using Combine = std::function<Value(Value, Value)>;

// A region that combines two scalars.
Block combiner(Builder& builder, DType dtype, const Combine& combine);

// Reduces several arrays together. `body` gets the accumulators, then the elements.
Values reduce(const Values& inputs, const Values& initial, const Dims& dims,
              const Builder::Body& body);
Value reduce(Value x, Value initial, const Dims& dims, const Combine& combine);

Value reduce_sum(Value x, const Dims& dims);
Value reduce_product(Value x, const Dims& dims);
Value reduce_max(Value x, const Dims& dims);
Value reduce_min(Value x, const Dims& dims);

// Gives `reduced` back the dimensions that it lost, with size 1.
Value keep_dims(Value reduced, const Dims& dims);

}  // namespace instep::hlo
