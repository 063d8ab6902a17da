#include "instep/hlo/random.h"

#include <numbers>

#include "instep/hlo/sort.h"
#include "instep/lower/arrays.h"
#include "instep/lower/kernel.h"

namespace instep::lower {
namespace {

// The kernel makes each device's part of the same bits, and learns where that lies from the first
// of its indices along each dimension.
Value draw_parts_by_kernel(Value state, const Type& type) {
  Values operands{state};
  const std::string letters = letters_for(type.rank());
  for (const int64_t size : type.shape) operands.push_back(places({size}, 0));
  return call_cpu_kernel("random_part", text(",", join(letters, ","), "->", letters), operands,
                         {type}, {{"whole", type.shape}})[0];
}

Value draw_bits(const Type& type) {
  const Value state = context().random_state();
  const target::Target& target = context().target();
  const int64_t count = element_count(type.shape);
  if (target.is_partitioned() && count > 1)
    return target.has_kernels ? draw_parts_by_kernel(state, type) : random_elements(state, type);
  if (!target.has_kernels || count == 0) return random_bits(state, type);
  return call_cpu_kernel("random_bits", "", {state}, {type})[0];
}

int digits_of(DType dtype) {
  return dtype == DType::kF64 ? 53 : dtype == DType::kF32 ? 24 : dtype == DType::kF16 ? 11 : 8;
}

// Uniform on [0, 1), on a grid that `dtype` holds exactly. The result is float32 or float64.
Value unit_uniform(DType dtype, const Shape& shape) {
  require(is_float(dtype), "expected floats");
  const int digits = digits_of(dtype);
  const DType word = dtype == DType::kF64 ? DType::kU64 : DType::kU32;
  const Value top = draw_bits({word, shape}) >> (8 * byte_size(word) - digits);
  // Processors convert signed integers faster.
  const Value whole = bitcast(top, dtype == DType::kF64 ? DType::kI64 : DType::kI32);
  return convert(whole, arithmetic_dtype(dtype)) * std::ldexp(1.0, -digits);
}

Value uniform(Value x, const Number& from, const Number& to) {
  const Value unit = unit_uniform(x.dtype(), x.shape());
  const Range finite{range_of(x.dtype()).low, range_of(x.dtype()).high};
  const Value low = from.to(unit.dtype(), finite);
  const Value high = to.to(unit.dtype(), finite);
  context().check_values(low <= high, "uniform_ expects from <= to.");
  const Value drawn = convert(low + unit * (high - low), x.dtype());
  // Rounding may have reached the open end.
  return select(drawn < convert(high, x.dtype()), drawn, convert(low, x.dtype()));
}

// Box and Muller's transform.
Value unit_normal(Value x) {
  Shape shape = x.shape();
  shape.insert(shape.begin(), 2);
  const Value pairs = unit_uniform(arithmetic_dtype(x.dtype()), shape);
  const Value radius = sqrt(-2 * log1p(-slice_dim(pairs, 0, 0, 1)));
  return reshape(radius * cos(2 * std::numbers::pi * slice_dim(pairs, 0, 1, 2)), x.shape());
}

// Never zero, so that it can divide.
Value unit_exponential(DType dtype, const Shape& shape) {
  return maximum(-log1p(-unit_uniform(dtype, shape)), std::numeric_limits<float>::min());
}

constexpr Range kPositive{.low = std::numeric_limits<double>::min()};

Value normal(Value x, const Number& mean, const Number& deviation) {
  const Value unit = unit_normal(x);
  return context().seal(mean.to(unit.dtype()) + deviation.to(unit.dtype(), Range{.low = 0}) * unit);
}

Value normal_of(Value mean, Value deviation, DType dtype) {
  require(is_float(dtype), "expected floats");
  const Value unit = unit_normal(zeros(dtype, broadcast_shapes(mean.shape(), deviation.shape())));
  context().check_values(deviation >= 0, "normal expects all elements of std >= 0.0");
  return convert(
      context().seal(convert(mean, unit.dtype()) + convert(deviation, unit.dtype()) * unit), dtype);
}

Value log_normal(Value x, const Number& mean, const Number& deviation) {
  const Value unit = unit_normal(x);
  return exp(mean.to(unit.dtype()) + deviation.to(unit.dtype(), kPositive) * unit);
}

Value exponential(Value x, const Number& rate) {
  const DType dtype = arithmetic_dtype(x.dtype());
  return context().seal(unit_exponential(dtype, x.shape()) / rate.to(dtype, kPositive));
}

Value cauchy(Value x, const Number& median, const Number& width) {
  const DType dtype = arithmetic_dtype(x.dtype());
  const Value angle = std::numbers::pi * (unit_uniform(dtype, x.shape()) - 0.5);
  return context().seal(median.to(dtype) +
                        width.to(dtype, kPositive) * unary("stablehlo.tan", angle));
}

Value geometric(Value x, const Number& probability) {
  require(x.dtype() != DType::kBool, "expected numbers");
  const Value p = probability.to(DType::kF64, Range{kPositive.low, std::nextafter(1.0, 0.0)});
  return convert(ceil(unit_exponential(DType::kF64, x.shape()) / -log1p(-p)), x.dtype());
}

Value bernoulli(Value x, const Number& probability) {
  return convert(unit_uniform(DType::kF32, x.shape()) < probability.to(DType::kF32, Range{0, 1}),
                 x.dtype());
}

Value bernoulli_of(Value x, Value probability) {
  const Value p = broadcast_to(widened(probability), x.shape());
  context().check_values((p >= 0) & (p <= 1), "probabilities must be between 0 and 1.");
  return convert(unit_uniform(p.dtype(), x.shape()) < p, x.dtype());
}

Values dropout(Value x, const Number& probability, std::optional<bool> is_training) {
  require_float(x);
  if (is_training == false) return {x, ~zeros(DType::kBool, x.shape())};
  const Value p = probability.to(arithmetic_dtype(x.dtype()), Range{0, 1});
  const Value is_kept = unit_uniform(p.dtype(), x.shape()) >= p;
  return {convert(context().seal(select(is_kept, widened(x) / (1 - p), 0)), x.dtype()), is_kept};
}

Value dropout_backward(Value grad, Value is_kept, const Number& scale) {
  if (!is_float(grad.dtype())) grad = convert(grad, DType::kF32);
  const Value wide = widened(grad);
  return convert(context().seal(wide * convert(is_kept, wide.dtype()) * scale.to(wide.dtype())),
                 grad.dtype());
}

// The largest integer up to which a dtype holds them all.
int64_t largest_whole(DType dtype) {
  if (dtype == DType::kBool) return 1;
  if (is_float(dtype)) return int64_t{1} << digits_of(dtype);
  return byte_size(dtype) == 8 ? std::numeric_limits<int64_t>::max()
                               : static_cast<int64_t>(range_of(dtype).high);
}

// From `start`, or else zero, to below `end`, or else to the largest.
Value integers(Value x, const std::optional<Number>& start, const std::optional<Number>& end) {
  const int64_t most = largest_whole(x.dtype());
  const auto top = static_cast<double>(most) + 1;
  const Range range{is_signed(x.dtype()) || is_float(x.dtype()) ? -top : 0, top};
  const Value low = start ? start->to(DType::kI64, range) : zeros(DType::kI64, {});
  const Value high =
      end ? end->to(DType::kI64, range) - 1 : integer_constant(context(), DType::kI64, most);
  context().check_values(low <= high, "random_ expects 'from' to be less than 'to'.");
  // The span of all int64 wraps to zero, and XLA's remainder by zero leaves the bits whole.
  const Value offset = draw_bits({DType::kU64, x.shape()}) % bitcast(high - low + 1, DType::kU64);
  return convert(bitcast(offset, DType::kI64) + low, x.dtype());
}

Value permutation(int64_t count, std::optional<DType> dtype) {
  const DType result = dtype.value_or(DType::kI64);
  require(result != DType::kBool && count - 1 <= largest_whole(result), "too many for the dtype");
  const Value keys = draw_bits({DType::kU64, {count}});
  return convert(sort({keys, places({count}, 0)}, 0)[1], result);
}

Value multinomial(Value weights, int64_t count, bool with_replacement) {
  require_float(weights);
  require(weights.rank() == 1 || weights.rank() == 2, "expected a vector or a matrix");
  const int64_t dim = weights.rank() - 1;
  const int64_t classes = weights.size(dim);
  require(count > 0 && classes > 0 && (with_replacement || count <= classes), "a wrong count");
  const Value p = widened(weights);
  const Value total = keep_dims(reduce_sum(p, {dim}), {dim});
  context().check_values((p >= 0) & (total > 0) & (total < highest(context(), p.dtype())),
                         "probabilities must be finite, not negative, and not all zero.");
  if (with_replacement && count > 1) {
    const Value bounds = running_sum(convert(p, DType::kF64), dim);
    const Value drawn = unit_uniform(DType::kF64, with_size(p.shape(), dim, count)) *
                        slice_dim(bounds, dim, classes - 1, classes);
    return search_sorted(bounds, drawn, /*right=*/true);
  }
  // Each class runs a race with its weight as its speed.
  const Value scores = p / total / unit_exponential(p.dtype(), p.shape());
  const Value place = places(p.shape(), dim);
  if (count > 1)
    return slice_dim(sort({scores, place}, dim, /*descending=*/true)[1], dim, 0, count);
  const Value wins = equal(scores, keep_dims(reduce_max(scores, {dim}), {dim}));
  return keep_dims(reduce_min(select(wins, place, classes - 1), {dim}), {dim});
}

Value random_relu(Value x, Value slopes, const Number& low, const Number& high, bool is_training) {
  require_float(x);
  const DType dtype = arithmetic_dtype(x.dtype());
  const Value place =
      is_training ? unit_uniform(dtype, x.shape()) : constant(context(), dtype, 0.5);
  const Value drawn = low.to(dtype) + place * (high.to(dtype) - low.to(dtype));
  const Value slope = convert(select(x <= 0, drawn, 1), x.dtype());
  if (is_training) context().update(slopes, slope);
  return context().seal(x * slope);
}

INSTEP_LOWER("uniform_", uniform);
INSTEP_LOWER("normal_", normal);
INSTEP_LOWER("normal.Tensor_Tensor",
             [](Value mean, Value deviation) { return normal_of(mean, deviation, mean.dtype()); });
INSTEP_LOWER("normal.Tensor_float", [](Value mean, const Number& deviation) {
  return normal_of(mean, deviation.to(widened(mean).dtype(), Range{.low = 0}), mean.dtype());
});
INSTEP_LOWER("normal.float_Tensor", [](const Number& mean, Value deviation) {
  return normal_of(mean.to(widened(deviation).dtype()), deviation, deviation.dtype());
});
INSTEP_LOWER("log_normal_", log_normal);
INSTEP_LOWER("exponential_", exponential);
INSTEP_LOWER("cauchy_", cauchy);
INSTEP_LOWER("geometric_", geometric);
INSTEP_LOWER("bernoulli_.float", bernoulli);
INSTEP_LOWER("bernoulli_.Tensor", bernoulli_of);
INSTEP_LOWER("native_dropout", dropout);
INSTEP_LOWER("native_dropout_backward", dropout_backward);
INSTEP_LOWER("random_.from", integers);
INSTEP_LOWER("random_.to", [](Value x, const Number& end) { return integers(x, {}, end); });
INSTEP_LOWER("random_", [](Value x) { return integers(x, {}, {}); });
INSTEP_LOWER("randperm", permutation);
INSTEP_LOWER("randperm.generator",
             [](int64_t count, const c10::IValue& /*generator*/, std::optional<DType> dtype) {
               return permutation(count, dtype);
             });
INSTEP_LOWER("multinomial", multinomial);
INSTEP_LOWER("rrelu_with_noise", random_relu);

}  // namespace
}  // namespace instep::lower
