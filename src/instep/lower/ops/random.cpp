#include <numbers>

#include "instep/lower/kernel.h"

namespace instep::lower {
namespace {

Value draw_bits(const Type& type) {
  const Value state = context().random_state();
  if (!context().target().has_cpu_kernels || element_count(type.shape) == 0) {
    return random_bits(state, type);
  }
  return call_cpu_kernel("random_bits", {state}, {type})[0];
}

// Uniform on [0, 1), on a grid that `dtype` holds exactly. The result is float32 or float64.
Value unit_uniform(DType dtype, const Shape& shape) {
  require(is_float(dtype), "expected floats");
  const int digits = dtype == DType::kF64   ? 53
                     : dtype == DType::kF32 ? 24
                     : dtype == DType::kF16 ? 11
                                            : 8;
  const DType word = dtype == DType::kF64 ? DType::kU64 : DType::kU32;
  const Value top = draw_bits({word, shape}) >> (8 * byte_size(word) - digits);
  // Processors convert signed integers faster.
  const Value whole = bitcast(top, dtype == DType::kF64 ? DType::kI64 : DType::kI32);
  return convert(whole, arithmetic_dtype(dtype)) * std::ldexp(1.0, -digits);
}

Value uniform(Value x, double low, double high) {
  require(low <= high, "an empty range");
  const Value drawn = convert(low + unit_uniform(x.dtype(), x.shape()) * (high - low), x.dtype());
  return select(drawn < high, drawn, low);  // Rounding may have reached the open end.
}

// Box and Muller's transform.
Value normal(Value x, const Number& mean, const Number& deviation) {
  const DType dtype = arithmetic_dtype(x.dtype());
  const Value pairs = unit_uniform(dtype, {2, x.count()});
  const Value radius = sqrt(-2 * log1p(-slice_dim(pairs, 0, 0, 1)));
  const Value unit = radius * cos(2 * std::numbers::pi * slice_dim(pairs, 0, 1, 2));
  return reshape(context().seal(mean.to(dtype) + deviation.to(dtype, Range{.low = 0}) * unit),
                 x.shape());
}

Value bernoulli(Value x, const Number& probability) {
  return convert(unit_uniform(DType::kF32, x.shape()) < probability.to(DType::kF32, Range{0, 1}),
                 x.dtype());
}

INSTEP_LOWER("uniform_", uniform);
INSTEP_LOWER("normal_", normal);
INSTEP_LOWER("bernoulli_.float", bernoulli);

}  // namespace
}  // namespace instep::lower
