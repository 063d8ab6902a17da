#include "instep/lower/arrays.h"
#include "instep/lower/ops/library.h"

namespace instep::lower {
namespace {

// Integers are counted as on CUDA, which Transformers' mixtures of experts rely on off the CPU.
Value histogram(Value x, int64_t bins, const c10::Scalar& low, const c10::Scalar& high) {
  if (!is_integer(x.dtype())) return call_library(context())[0];
  context().keep_on_device();  // The CPU's kernel takes only floats.
  require(bins > 0 && low.toLong() <= high.toLong(), "no such bins");
  if (x.count() == 0) return zeros(x.dtype(), {bins});
  const Value values = convert(flatten(x), DType::kI64);
  Value first = integer_constant(context(), DType::kI64, low.toLong());
  Value last = integer_constant(context(), DType::kI64, high.toLong());
  if (low.toLong() == high.toLong()) {
    first = reduce_min(values, {0});
    last = reduce_max(values, {0});
    const Value margin = convert(equal(first, last), DType::kI64);
    first = first - margin;
    last = last + margin;
  }
  const Value widest =
      integer_constant(context(), DType::kI64, std::numeric_limits<int64_t>::max() / bins);
  context().check_values((last - first > 0) & (last - first <= widest),
                         "its range times its bins passes 64 bits. Count doubles instead.");
  const Value bin = minimum((values - first) * bins / (last - first), bins - 1);
  return put(zeros(x.dtype(), {bins}), 0, select((values >= first) & (values <= last), bin, -1),
             full_like(flatten(x), 1), add);
}

INSTEP_LOWER("histc", histogram);

}  // namespace
}  // namespace instep::lower
