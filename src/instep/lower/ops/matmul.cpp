#include "instep/lower/kernel.h"

namespace instep::lower {
namespace {

// a @ b + bias, for matrices or batches of them. The bias may be null.
Value product(Value a, Value b, Value bias = {}) {
  require_same_dtype({a, b, bias});
  require(a.dtype() != DType::kBool, "a product of bools");
  // This applies the shape rules for both paths; if it goes unused, it is not printed.
  Value result = matmul(a, b, arithmetic_dtype(a.dtype()));
  const target::Target& target = context().target();
  const bool lacks_product =
      target.has_kernels || (byte_size(a.dtype()) == 8 && !target.has_long_products);
  if (is_integer(a.dtype()) && lacks_product) {
    // The terms are fused into their sum.
    result = reduce_sum(unsqueeze(convert(a, DType::kI64), a.rank()) *
                            unsqueeze(convert(b, DType::kI64), b.rank() - 2),
                        {a.rank() - 1});
    result = convert(result, a.dtype());
  }
  if (bias) result = result + broadcast_to(widened(bias), result.shape());
  result = convert(result, a.dtype());
  if (!suits_cpu_kernel({a, b, bias})) return result;
  return call_cpu_kernel("matmul", "bmk,bkn,+bmn->bmn", {a, b, bias}, {result.type()})[0];
}

template <int64_t kRank>
Value multiply(Value a, Value b) {
  require(a.rank() == kRank, "expected rank ", kRank);
  return product(a, b);
}

// beta * addend + alpha * (a @ b)
template <int64_t kRank>
Value multiply_add(Value addend, Value a, Value b, const Number& beta, const Number& alpha) {
  require(a.rank() == kRank, "expected rank ", kRank);
  if (beta.constant() == 1 && alpha.constant() == 1) return product(a, b, addend);
  require_same_dtype({a, b, addend});
  const Value plain = product(widened(a), widened(b));  // So that the sum is rounded once.
  const Value weight = beta.to(plain.dtype());
  // A beta of zero ignores the addend, NaN and all.
  const Value term =
      select(equal(weight, 0), 0, weight * broadcast_to(widened(addend), plain.shape()));
  return convert(context().seal(term + alpha.to(plain.dtype()) * plain), a.dtype());
}

Value matrix_vector(Value matrix, Value vector) {
  require(vector.rank() == 1, "expected a vector");
  return flatten(multiply<2>(matrix, unsqueeze(vector, 1)));
}

Value matrix_vector_add(Value addend, Value matrix, Value vector, const Number& beta,
                        const Number& alpha) {
  require(vector.rank() == 1 && addend.rank() <= 1, "expected vectors");
  return flatten(
      multiply_add<2>(unsqueeze(flatten(addend), 1), matrix, unsqueeze(vector, 1), beta, alpha));
}

// The sum of a batch of products is one product with a longer inner dimension.
Value batch_sum_add(Value addend, Value a, Value b, const Number& beta, const Number& alpha) {
  require(a.rank() == 3 && b.rank() == 3 && a.size(0) == b.size(0) && a.size(2) == b.size(1),
          "the batches do not match");
  const int64_t inner = a.size(0) * a.size(2);
  return multiply_add<2>(addend, reshape(move_dim(a, 0, 1), {a.size(1), inner}),
                         reshape(b, {inner, b.size(2)}), beta, alpha);
}

Value dot(Value a, Value b) {
  require(a.rank() == 1, "expected a vector");
  return reshape(matrix_vector(unsqueeze(a, 0), b), {});
}

INSTEP_LOWER("mm", multiply<2>);
INSTEP_LOWER("bmm", multiply<3>);
INSTEP_LOWER("addmm", multiply_add<2>);
INSTEP_LOWER("baddbmm", multiply_add<3>);
INSTEP_LOWER("addbmm", batch_sum_add);
INSTEP_LOWER("mv", matrix_vector);
INSTEP_LOWER("addmv", matrix_vector_add);
INSTEP_LOWER("dot", dot);
INSTEP_LOWER("vdot", dot);

}  // namespace
}  // namespace instep::lower
