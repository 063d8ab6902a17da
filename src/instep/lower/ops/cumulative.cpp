#include "instep/hlo/window.h"
#include "instep/lower/arrays.h"
#include "instep/lower/ops/exponential.h"

namespace instep::lower {
namespace {

template <Value (*kCombine)(Value, Value), int kIdentity>
Value accumulate(Value x, int64_t dim, std::optional<DType> dtype) {
  const bool keeps_dtype =
      is_float(x.dtype()) || is_written(context().arguments().schema.returns()[0]);
  const DType result = dtype.value_or(keeps_dtype ? x.dtype() : DType::kI64);
  require(result != DType::kBool, "a sum of bools");
  require(!is_written(context().arguments().schema.returns()[0]) || result == x.dtype(),
          "another dtype in place");
  x = widened(convert(x, result));
  return convert(scan(x, scalar_like(x, kIdentity), wrap_dim(dim, x.rank()), kCombine), result);
}

// With the last place so far that holds the extreme, or a NaN.
template <bool kMax>
Values running_extreme(Value x, int64_t dim) {
  dim = wrap_dim(dim, x.rank());
  if (x.count() <= 1) return {x, zeros(DType::kI64, x.shape())};
  const Value best = kMax ? scan(x, lowest(context(), x.dtype()), dim, maximum)
                          : scan(x, highest(context(), x.dtype()), dim, minimum);
  const Value place = select(equal(x, best) | is_nan(x), places(x.shape(), dim), 0);
  return {best, scan(place, scalar_like(place, 0), dim, maximum)};
}

Value log_cumsum_exp(Value x, int64_t dim) {
  require_float(x);
  const Value wide = widened(x);
  return convert(scan(wide, lowest(context(), wide.dtype()), wrap_dim(dim, x.rank()), log_add_exp),
                 x.dtype());
}

INSTEP_LOWER("cumsum", accumulate<add, 0>);
INSTEP_LOWER("cumprod", accumulate<product_of, 1>);
INSTEP_LOWER("cummax", running_extreme<true>);
INSTEP_LOWER("cummin", running_extreme<false>);
INSTEP_LOWER("_logcumsumexp", log_cumsum_exp);

}  // namespace
}  // namespace instep::lower
