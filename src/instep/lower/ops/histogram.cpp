#include "instep/lower/arrays.h"
#include "instep/lower/ops/library.h"
#include "instep/lower/pointwise.h"

namespace instep::lower {
namespace {

// The bounds are the data's own if those given are equal.
std::pair<Value, Value> bounds_of(Value values, const c10::Scalar& low, const c10::Scalar& high) {
  const auto constant_of = [&](const c10::Scalar& x) {
    return is_float(values.dtype()) ? scalar_like(values, x.toDouble())
                                    : integer_constant(context(), values.dtype(), x.toLong());
  };
  if (low.toDouble() != high.toDouble()) return {constant_of(low), constant_of(high)};
  const Value first = reduce_min(values, {0});
  const Value last = reduce_max(values, {0});
  const Value margin = convert(equal(first, last), values.dtype());
  return {first - margin, last + margin};
}

// Integers are counted as on CUDA, which Transformers' mixtures of experts rely on off the CPU.
Value histogram(Value x, int64_t bins, const c10::Scalar& low, const c10::Scalar& high) {
  const bool is_whole = is_integer(x.dtype());
  if (!is_whole && context().target().has_kernels) return call_library(context())[0];
  context().keep_on_device();  // The CPU's kernel takes only floats.
  require(bins > 0 && low.toDouble() <= high.toDouble() && x.dtype() != DType::kBool,
          "no such bins");
  if (x.count() == 0) return zeros(x.dtype(), {bins});
  const Value values = is_whole ? convert(flatten(x), DType::kI64) : widened(flatten(x));
  const auto [first, last] = bounds_of(values, low, high);
  const Value span = last - first;
  context().check_values((span > 0) & (span < (is_whole ? highest(context(), DType::kI64) / bins
                                                        : highest(context(), span.dtype()))),
                         is_whole
                             ? "its range times its bins passes 64 bits. Count doubles instead."
                             : "its range is not finite.");
  const Value bin = minimum(convert(divide((values - first) * bins, span), DType::kI64), bins - 1);
  const Value counts =
      put(zeros(DType::kI64, {bins}), 0, select((values >= first) & (values <= last), bin, -1),
          full_like(bin, 1), add);
  return convert(counts, x.dtype());
}

INSTEP_LOWER("histc", histogram);

}  // namespace
}  // namespace instep::lower
