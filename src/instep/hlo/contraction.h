#pragma once

#include "instep/hlo/builder.h"

namespace instep::hlo {

struct DotDims {
  Dims batch;
  Dims contracting;
};

// The result's dimensions are the batch, then the rest of `a`, then the rest of `b`.
Value dot_general(Value a, const DotDims& a_dims, Value b, const DotDims& b_dims, DType result);

// [..., m, k] by [..., k, n], with equal leading dimensions.
Value matmul(Value a, Value b, DType result);

}  // namespace instep::hlo
