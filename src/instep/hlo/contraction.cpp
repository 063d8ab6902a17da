#include "instep/hlo/contraction.h"

#include "instep/hlo/elementwise.h"
#include "instep/hlo/movement.h"

namespace instep::hlo {
namespace {

Shape free_sizes(Value x, const DotDims& dims) {
  Dims bound = dims.batch;
  bound.insert(bound.end(), dims.contracting.begin(), dims.contracting.end());
  return pick(x.shape(), other_dims(x.rank(), bound));
}

}  // namespace

Value dot_general(Value a, const DotDims& a_dims, Value b, const DotDims& b_dims, DType result) {
  Shape shape = pick(a.shape(), a_dims.batch);
  require(a.dtype() == b.dtype() && shape == pick(b.shape(), b_dims.batch) &&
              pick(a.shape(), a_dims.contracting) == pick(b.shape(), b_dims.contracting),
          "cannot multiply ", a.type(), " by ", b.type());
  for (const Shape& sizes : {free_sizes(a, a_dims), free_sizes(b, b_dims)}) {
    shape.insert(shape.end(), sizes.begin(), sizes.end());
  }
  if (a.count() == 0) return broadcast_to(constant(a.builder(), result, 0), shape);
  const Value product = a.builder().emit(
      "stablehlo.dot_general", {a, b}, {{result, shape}},
      verbatim(text("dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = [",
                    join(a_dims.batch), "], rhs_batching_dimensions = [", join(b_dims.batch),
                    "], lhs_contracting_dimensions = [", join(a_dims.contracting),
                    "], rhs_contracting_dimensions = [", join(b_dims.contracting), "]>",
                    a.builder().precision_attribute(a.dtype()))))[0];
  a.builder().weigh(product.count() * element_count(pick(a.shape(), a_dims.contracting)));
  return product;
}

Value matmul(Value a, Value b, DType result) {
  const int64_t rank = a.rank();
  require(rank >= 2 && b.rank() == rank, "cannot multiply ", a.type(), " by ", b.type());
  const Dims batch = dim_range(0, rank - 2);
  return dot_general(a, {batch, {rank - 1}}, b, {batch, {rank - 2}}, result);
}

}  // namespace instep::hlo
