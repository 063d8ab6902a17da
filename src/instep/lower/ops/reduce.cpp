#include <cmath>

#include "instep/lower/arrays.h"
#include "instep/lower/kernel.h"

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

// `kReduce` widens its operand.
template <Value (*kReduce)(Value, const Dims&)>
Value total(Value x, const OptionalDims& dims, bool keep, OptionalDType dtype) {
  const DType result = dtype.value_or(is_float(x.dtype()) ? x.dtype() : DType::kI64);
  return convert(Reduction(x, dims, keep)(kReduce, convert(x, result)), result);
}

Value sum(Value x, const OptionalDims& dims, bool keep, OptionalDType dtype) {
  return total<sum_over>(x, dims, keep, dtype);
}

Value product_over(Value x, const Dims& dims) { return reduce_product(widened(x), dims); }

// Eager PyTorch squares float32 in float64. A power of two gives that range, and rounds nothing.
Value scale_against_overflow(Value x, const OptionalDims& dims) {
  const Value largest = Reduction(x, dims, true)(reduce_max, abs(x));
  return select(largest > 0x1p50, full_like(largest, 0x1p-80), 1);
}

// The variance or its root, and the mean.
template <bool kRoot>
Values moments(Value x, const OptionalDims& dims, const std::optional<c10::Scalar>& correction,
               bool keep) {
  require_float(x);
  const Reduction over(x, dims, keep);
  const Value scale = scale_against_overflow(widened(x), dims);
  const Value wide = widened(x) * scale;
  const Value centered = wide - Reduction(x, dims, true)(reduce_sum, wide) / over.count();
  const double freedom = static_cast<double>(over.count()) - correction.value_or(1).toDouble();
  const Value variance = over(reduce_sum, centered * centered) / std::max(freedom, 0.0);
  const Value inverse = 1 / reshape(scale, variance.shape());
  const Value root_or_square = kRoot ? sqrt(variance) : context().seal(variance * inverse);
  return {convert(context().seal(root_or_square * inverse), x.dtype()),
          convert(context().seal(over(reduce_sum, wide) / over.count() * inverse), x.dtype())};
}

template <bool kRoot>
Value spread(Value x, const OptionalDims& dims, const std::optional<c10::Scalar>& correction,
             bool keep) {
  return moments<kRoot>(x, dims, correction, keep)[0];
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
  if (!dim || x.rank() == 0) {
    if (dim) wrap_dim(*dim, 0);
    return reshape(place_of_extreme<kReduce>(flatten(x), 0, false), Shape(keep ? x.rank() : 0, 1));
  }
  const Dims dims{wrap_dim(*dim, x.rank())};
  const Value wins = equal(x, extreme<kReduce>(x, dims, true)) | is_nan(x);
  return extreme<reduce_min>(select(wins, places(x.shape(), dims[0]), x.size(dims[0])), dims, keep);
}

template <Value (*kReduce)(Value, const Dims&)>
Value argument_of_extreme(Value x, std::optional<int64_t> dim, bool keep) {
  require(x.dtype() != DType::kBool, "bools have no extreme");
  return place_of_extreme<kReduce>(x, dim, keep);
}

template <Value (*kReduce)(Value, const Dims&)>
Values extreme_and_place(Value x, int64_t dim, bool keep) {
  return {extreme<kReduce>(x, {dim}, keep), place_of_extreme<kReduce>(x, dim, keep)};
}

Values both_extremes(Value x, std::optional<int64_t> dim, bool keep) {
  const Dims dims = dim ? Dims{*dim} : Dims{};
  return {extreme<reduce_min>(x, dims, keep), extreme<reduce_max>(x, dims, keep)};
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
INSTEP_LOWER("nansum", [](Value x, const OptionalDims& dims, bool keep, OptionalDType dtype) {
  return sum(select(is_nan(x), 0, x), dims, keep, dtype);
});
INSTEP_LOWER("count_nonzero.dim_IntList", [](Value x, const Dims& dims) {
  return sum(convert(x, DType::kBool), dims, false, {});
});
INSTEP_LOWER("prod",
             [](Value x, OptionalDType dtype) { return total<product_over>(x, {}, false, dtype); });
INSTEP_LOWER("prod.dim_int", [](Value x, int64_t dim, bool keep, OptionalDType dtype) {
  return total<product_over>(x, Dims{dim}, keep, dtype);
});
INSTEP_LOWER("var_mean.correction", moments<false>);
INSTEP_LOWER("std_mean.correction", moments<true>);
INSTEP_LOWER("var.correction", spread<false>);
INSTEP_LOWER("std.correction", spread<true>);
INSTEP_LOWER("mean.dim", mean);
INSTEP_LOWER("mean", [](Value x, OptionalDType dtype) { return mean(x, {}, false, dtype); });
INSTEP_LOWER("amax", extreme<reduce_max>);
INSTEP_LOWER("amin", extreme<reduce_min>);
INSTEP_LOWER("max", [](Value x) { return extreme<reduce_max>(x, {}, false); });
INSTEP_LOWER("min", [](Value x) { return extreme<reduce_min>(x, {}, false); });
INSTEP_LOWER("max.dim", extreme_and_place<reduce_max>);
INSTEP_LOWER("min.dim", extreme_and_place<reduce_min>);
INSTEP_LOWER("aminmax", both_extremes);
INSTEP_LOWER("argmax", argument_of_extreme<reduce_max>);
INSTEP_LOWER("argmin", argument_of_extreme<reduce_min>);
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
INSTEP_LOWER("norm.ScalarOpt_dim_dtype", [](Value x, const std::optional<c10::Scalar>& order,
                                            const Dims& dims, bool keep, DType dtype) {
  return vector_norm(x, order.value_or(2).toDouble(), dims, keep, dtype);
});
INSTEP_LOWER("linalg_vector_norm", [](Value x, const c10::Scalar& order, const OptionalDims& dims,
                                      bool keep, OptionalDType dtype) {
  return vector_norm(x, order.toDouble(), dims, keep, dtype);
});

}  // namespace
}  // namespace instep::lower
