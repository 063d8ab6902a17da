// Ops that sort, or search what is sorted. NaN comes after every number.

#include "instep/hlo/division.h"
#include "instep/hlo/sort.h"
#include "instep/hlo/window.h"
#include "instep/lower/arrays.h"
#include "instep/lower/ops/library.h"
#include "instep/lower/pointwise.h"

namespace instep::lower {
namespace {

// On the CPU, XLA compares all pairs to find some.
bool prefers_library(int64_t work) {
  constexpr int64_t kLeastWork = 16'384;
  return context().target().has_whole_kernels() && work >= kLeastWork;
}

// PyTorch's kernel is faster than a sort, and picks among equal values as eager does. A router that
// starts at zero has nothing else.
Values picked_as_in_eager(Value x, const Values& lowered, std::optional<int64_t> dim = {}) {
  if (!context().target().has_kernels || lowered[0].count() == 0 || x.count() <= 1) return lowered;
  if (!dim) return by_library(lowered);
  const int64_t place = wrap_dim(*dim, x.rank());
  const std::string given = letters_for(x.rank(), place);
  const std::string picked = std::string(given).erase(place, x.rank() - lowered[0].rank());
  return by_library(lowered, text(given, "->", picked, ",", picked, ","));
}

// A tensor sorted along one dimension, with each element's old place.
struct Sorted {
  Sorted(Value self, int64_t along, bool descending = false)
      : dim(wrap_dim(along, self.rank())), is_scalar(self.rank() == 0) {
    const Value x = at_least_1d(self);
    arrays = sort({x, places(x.shape(), dim)}, dim, descending);
  }

  int64_t size() const { return arrays[0].size(dim); }

  Values first(int64_t count) const {
    Values result;
    for (const Value array : arrays) {
      const Value kept = slice_dim(array, dim, 0, count);
      result.push_back(is_scalar ? reshape(kept, {}) : kept);
    }
    return result;
  }

  // `place` is a scalar, or has one element for each row.
  Values at(Value place, bool keep) const {
    require(size() > 0, "an empty dimension");
    const Shape shape = with_size(arrays[0].shape(), dim, 1);
    Values result;
    for (const Value array : arrays) {
      const Value picked = take_along(array, dim, broadcast_to(place, shape));
      result.push_back(keep && !is_scalar ? picked : reduce_max(picked, {dim}));
    }
    return result;
  }

  Value count(Value truth) const {
    return keep_dims(reduce_sum(convert(truth, DType::kI64), {dim}), {dim});
  }

  int64_t dim;
  bool is_scalar;
  Values arrays;
};

void require_numbers(Value x) { require(x.dtype() != DType::kBool, "expected numbers"); }

Values sort_stable(Value x, std::optional<bool> /*stable*/, int64_t dim, bool descending) {
  const Sorted sorted(x, dim, descending);
  const Values all = sorted.first(sorted.size());
  return {stored_like_inputs(all[0]), stored_like_inputs(all[1])};
}

Values top(Value x, int64_t count, int64_t dim, bool largest) {
  require_numbers(x);
  return picked_as_in_eager(
      x, Sorted(x, dim, largest).first(x.rank() == 0 && count == 0 ? 1 : count), dim);
}

Values kth_value(Value x, int64_t k, int64_t dim, bool keep) {
  require_numbers(x);
  const Sorted sorted(x, dim);
  require(k >= 1 && k <= sorted.size(), "k is out of range");
  return picked_as_in_eager(x, sorted.at(integer_constant(context(), DType::kI64, k - 1), keep),
                            dim);
}

template <bool kSkipsNan>
Values middle_of(Value x, int64_t dim, bool keep) {
  require_numbers(x);
  const Sorted sorted(x, dim);
  const Value numbers = sorted.count(~is_nan(sorted.arrays[0]));
  const Value middle = (numbers - 1) / 2;
  return sorted.at(kSkipsNan ? middle : select(numbers < sorted.size(), numbers, middle), keep);
}

template <bool kSkipsNan>
Values median(Value x, int64_t dim, bool keep) {
  return picked_as_in_eager(x, middle_of<kSkipsNan>(x, dim, keep), dim);
}

template <bool kSkipsNan>
Values median_of_all(Value x) {
  return picked_as_in_eager(x, {middle_of<kSkipsNan>(flatten(x), 0, false)[0]});
}

// The least of the commonest values, at its last place.
Values mode(Value x, int64_t dim, bool keep) {
  const Sorted sorted(x, dim);
  dim = sorted.dim;
  const Value values = sorted.arrays[0];
  const Value place = places(values.shape(), dim);
  const Value starts_run = not_equal(values, take_along(values, dim, place - 1));
  const Value run = place - scan(select(starts_run, place, 0), scalar_like(place, 0), dim, maximum);
  const Value is_longest = equal(run, keep_dims(reduce_max(run, {dim}), {dim}));
  return sorted.at(keep_dims(reduce_min(select(is_longest, place, sorted.size()), {dim}), {dim}),
                   keep);
}

Value promoted(Value x, Value other) {
  return convert(
      x, dtype_of(c10::promoteTypes(scalar_type_of(x.dtype()), scalar_type_of(other.dtype()))));
}

Value search(Value sequence, Value wanted, bool as_int32, bool right,
             const std::optional<std::string>& side, Value sorter) {
  require(!side || *side == "right" || (*side == "left" && !right), "a wrong side");
  right |= side == "right";
  const int64_t dim = sequence.rank() - 1;
  const int64_t size = sequence.size(dim);
  require_numbers(sequence);
  require(dim == 0 || (wanted.rank() == sequence.rank() &&
                       with_size(wanted.shape(), dim, size) == sequence.shape()),
          "the shapes do not match");
  if (sorter) {
    require(sorter.type() == Type{DType::kI64, sequence.shape()}, "a wrong sorter");
    sequence = take_along(sequence, dim, checked(sorter, size));
  }
  if (wanted.rank() > 0 || is_float(wanted.dtype()) != is_float(sequence.dtype())) {
    sequence = promoted(sequence, wanted);
  }
  const Value x = convert(dim == 0 ? flatten(wanted) : wanted, sequence.dtype());
  const Value found = search_sorted(sequence, x, right);
  return reshape(convert(found, as_int32 ? DType::kI32 : DType::kI64), wanted.shape());
}

Value bucketize(Value x, Value boundaries, bool as_int32, bool right) {
  require(boundaries.rank() == 1, "expected a vector");
  return search(boundaries, x, as_int32, right, {}, {});
}

Value as_tensor(const Number& number) { return number.to(dtype_of(number.type())); }

Value is_in(Value x, Value set, bool /*is_unique*/, bool invert) {
  require_numbers(x);
  require_numbers(set);
  const Value matches = equal(unsqueeze(promoted(x, set), x.rank()), flatten(promoted(set, x)));
  const Value found = reduce_max(matches, {x.rank()});
  if (prefers_library(x.count() * (set.count() / 64))) return by_library({found})[0];
  return invert ? ~found : found;
}

INSTEP_LOWER("sort.stable", sort_stable);
INSTEP_LOWER("topk", top);
INSTEP_LOWER("kthvalue", kth_value);
INSTEP_LOWER("median.dim", median<false>);
INSTEP_LOWER("nanmedian.dim", median<true>);
INSTEP_LOWER("median", median_of_all<false>);
INSTEP_LOWER("nanmedian", median_of_all<true>);
INSTEP_LOWER("mode", mode);
INSTEP_LOWER("searchsorted.Tensor", search);
INSTEP_LOWER("searchsorted.Scalar", [](Value sequence, const Number& x, bool as_int32, bool right,
                                       const std::optional<std::string>& side, Value sorter) {
  return search(sequence, as_tensor(x), as_int32, right, side, sorter);
});
INSTEP_LOWER("bucketize.Tensor", [](Value x, Value boundaries, bool as_int32, bool right) {
  const Value found = bucketize(x, boundaries, as_int32, right);
  return prefers_library(x.count()) ? by_library({found})[0] : found;
});
INSTEP_LOWER("bucketize.Scalar", [](const Number& x, Value boundaries, bool as_int32, bool right) {
  return bucketize(as_tensor(x), boundaries, as_int32, right);
});
INSTEP_LOWER("isin.Tensor_Tensor", is_in);

}  // namespace
}  // namespace instep::lower
