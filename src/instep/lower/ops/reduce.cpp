#include <cmath>

#include "instep/lower/lowering.h"

namespace instep::lower {
namespace {

using OptionalDims = std::optional<Dims>;
using OptionalDType = std::optional<DType>;

// The dimensions that a reduction removes. Naming none names all.
class Reduction {
 public:
  Reduction(Value x, const OptionalDims& dims, bool keep) : keep_(keep) {
    for (const int64_t dim : dims.value_or(Dims{})) dims_.push_back(wrap_dim(dim, x.rank()));
    require(x.rank() > 0 || dims_.size() <= 1, "a repeated dimension");
    if (dims_.empty() || x.rank() == 0) dims_ = dim_range(0, x.rank());
    count_ = element_count(pick(x.shape(), dims_));
  }

  int64_t count() const { return count_; }

  Value operator()(Value (*reduce)(Value, const Dims&), Value x) const {
    const Value reduced = reduce(x, dims_);
    return keep_ ? keep_dims(reduced, dims_) : reduced;
  }

 private:
  Dims dims_;
  bool keep_;
  int64_t count_;
};

Value sum(Value x, const OptionalDims& dims, bool keep, OptionalDType dtype) {
  const DType result = dtype.value_or(is_float(x.dtype()) ? x.dtype() : DType::kI64);
  return convert(Reduction(x, dims, keep)(reduce_sum, widened(convert(x, result))), result);
}

Value mean(Value x, const OptionalDims& dims, bool keep, OptionalDType dtype) {
  x = convert(x, dtype.value_or(x.dtype()));
  require_float(x);
  const Reduction over(x, dims, keep);
  return convert(context().seal(over(reduce_sum, widened(x)) / over.count()), x.dtype());
}

template <Value (*kReduce)(Value, const Dims&)>
Value extreme(Value x, const Dims& dims, bool keep) {
  const Reduction over(x, dims, keep);
  require(over.count() > 0, "an extreme of nothing");
  return over(kReduce, x);
}

// The first place of the extreme, where NaN beats every number.
template <Value (*kReduce)(Value, const Dims&)>
Value place_of_extreme(Value x, std::optional<int64_t> dim, bool keep) {
  require(x.dtype() != DType::kBool, "bools have no extreme");
  if (!dim || x.rank() == 0) {
    if (dim) wrap_dim(*dim, 0);
    return reshape(place_of_extreme<kReduce>(flatten(x), 0, false), Shape(keep ? x.rank() : 0, 1));
  }
  const Dims dims{wrap_dim(*dim, x.rank())};
  const Value wins = equal(x, extreme<kReduce>(x, dims, true)) | is_nan(x);
  const Value places = iota(context(), {DType::kI64, x.shape()}, dims[0]);
  return extreme<reduce_min>(select(wins, places, x.size(dims[0])), dims, keep);
}

// `any` and `all` are the extremes of bools. Unlike the others, an empty list names no dimension.
template <Value (*kReduce)(Value, const Dims&)>
Value logical(Value x, const OptionalDims& dims, bool keep) {
  Value truth = convert(x, DType::kBool);
  if (!dims || !dims->empty()) truth = Reduction(x, dims, keep)(kReduce, truth);
  return x.dtype() == DType::kU8 ? convert(truth, DType::kU8) : truth;
}

Value vector_norm(Value x, double order, const OptionalDims& dims, bool keep, OptionalDType dtype) {
  require_float(x);
  const DType result = dtype.value_or(x.dtype());
  require(c10::promoteTypes(scalar_type_of(x.dtype()), scalar_type_of(result)) ==
              scalar_type_of(result),
          "a narrowing dtype");
  const Reduction over(x, dims, keep);
  require(over.count() > 0 || (order >= 0 && !std::isinf(order)), "this norm of nothing");
  const Value size = abs(widened(convert(x, result)));
  Value norm;
  if (std::isinf(order)) {
    norm = over(order > 0 ? reduce_max : reduce_min, size);
  } else if (order == 0) {
    norm = over(reduce_sum, convert(not_equal(size, 0), size.dtype()));
  } else if (order == 1) {
    norm = over(reduce_sum, size);
  } else if (order == 2) {
    norm = sqrt(over(reduce_sum, size * size));
  } else {
    norm = power(over(reduce_sum, power(size, order)), 1 / order);
  }
  return convert(context().seal(norm), result);
}

INSTEP_LOWER("sum.dim_IntList", sum);
INSTEP_LOWER("sum", [](Value x, OptionalDType dtype) { return sum(x, {}, false, dtype); });
INSTEP_LOWER("mean.dim", mean);
INSTEP_LOWER("mean", [](Value x, OptionalDType dtype) { return mean(x, {}, false, dtype); });
INSTEP_LOWER("amax", extreme<reduce_max>);
INSTEP_LOWER("amin", extreme<reduce_min>);
INSTEP_LOWER("max", [](Value x) { return extreme<reduce_max>(x, {}, false); });
INSTEP_LOWER("min", [](Value x) { return extreme<reduce_min>(x, {}, false); });
INSTEP_LOWER("argmax", place_of_extreme<reduce_max>);
INSTEP_LOWER("argmin", place_of_extreme<reduce_min>);
INSTEP_LOWER("any.dims", logical<reduce_max>);
INSTEP_LOWER("all.dims", logical<reduce_min>);
INSTEP_LOWER("any.dim", [](Value x, int64_t dim, bool keep) {
  return logical<reduce_max>(x, Dims{dim}, keep);
});
INSTEP_LOWER("all.dim", [](Value x, int64_t dim, bool keep) {
  return logical<reduce_min>(x, Dims{dim}, keep);
});
INSTEP_LOWER("any", [](Value x) { return logical<reduce_max>(x, {}, false); });
INSTEP_LOWER("all", [](Value x) { return logical<reduce_min>(x, {}, false); });
INSTEP_LOWER("norm.ScalarOpt_dim",
             [](Value x, const std::optional<c10::Scalar>& order, const Dims& dims, bool keep) {
               return vector_norm(x, order.value_or(2).toDouble(), dims, keep, {});
             });
INSTEP_LOWER("linalg_vector_norm", [](Value x, const c10::Scalar& order, const OptionalDims& dims,
                                      bool keep, OptionalDType dtype) {
  return vector_norm(x, order.toDouble(), dims, keep, dtype);
});

}  // namespace
}  // namespace instep::lower
