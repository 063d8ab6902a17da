#include <torch/library.h>

#include "instep/lower/arrays.h"
#include "instep/lower/pointwise.h"

namespace instep::lower {
namespace {

Value cat(Values parts, int64_t dim) {
  require(!parts.empty(), "nothing to concatenate");
  c10::ScalarType common = scalar_type_of(parts[0].dtype());
  for (const Value part : parts) common = c10::promoteTypes(common, scalar_type_of(part.dtype()));
  for (Value& part : parts) part = convert(part, dtype_of(common));
  // A tensor of shape [0] goes with any shape.
  const Value first = parts[0];
  std::erase_if(parts, [](Value part) { return part.shape() == Shape{0}; });
  if (parts.empty()) return first;

  return in_format_of_inputs(concatenate(parts, wrap_dim(dim, parts[0].rank())),
                             context().arguments().tensors.size());
}

// Column minus row, for each element of the last two dimensions.
Value diagonal_index(Value x) {
  const Shape shape{x.size(-2), x.size(-1)};
  return places(shape, 1) - places(shape, 0);
}

Value constant_pad(Value x, const Shape& padding, const Number& value) {
  require(padding.size() % 2 == 0 && std::ssize(padding) <= 2 * x.rank(), "bad padding");
  Shape low(x.rank(), 0);
  Shape high(x.rank(), 0);
  for (int64_t i = 0; i < std::ssize(padding) / 2; ++i) {
    const int64_t dim = x.rank() - 1 - i;
    low[dim] = padding[2 * i];
    high[dim] = padding[2 * i + 1];
    require(x.size(dim) + std::min<int64_t>(low[dim], 0) + std::min<int64_t>(high[dim], 0) >= 0,
            "the padding removes too much");
  }
  return pad(x, value.to(x.dtype()), low, high);
}

Value flip(Value x, Dims dims) {
  for (int64_t& dim : dims) dim = wrap_dim(dim, x.rank());
  return stored_like_inputs(reshape(reverse(at_least_1d(x), dims), x.shape()));
}

Value rolled(Value x, const Number& shift, int64_t dim) {
  const int64_t size = x.size(dim);
  if (const std::optional<double> known = shift.constant(); known && std::abs(*known) < 0x1p53) {
    const int64_t cut = size - (static_cast<int64_t>(*known) % size + size) % size;
    return concatenate({slice_dim(x, dim, cut, size), slice_dim(x, dim, 0, cut)}, dim);
  }
  const Value length = integer_constant(context(), DType::kI64, size);
  Values start(x.rank(), integer_constant(context(), DType::kI64, 0));
  start[dim] = (length - shift.to(DType::kI64) % length) % length;
  return dynamic_slice(concatenate({x, x}, dim), start, x.shape());
}

Value roll(Value x, const std::vector<Number>& shifts, const Dims& dims) {
  if (dims.empty()) return reshape(roll(flatten(x), shifts, {0}), x.shape());
  require(shifts.size() == dims.size() && x.rank() > 0, "a shift for each dimension");
  for (size_t i = 0; i < dims.size() && x.count() > 0; ++i) {
    x = rolled(x, shifts[i], wrap_dim(dims[i], x.rank()));
  }
  return x;
}

INSTEP_LOWER("cat", cat);
INSTEP_LOWER("flip", flip);
INSTEP_LOWER("roll", roll);
INSTEP_LOWER("constant_pad_nd", constant_pad);
INSTEP_LOWER("tril", [](Value x, const Number& diagonal) {
  return select(diagonal_index(x) <= diagonal.to(DType::kI64), x, 0);
});
INSTEP_LOWER("triu", [](Value x, const Number& diagonal) {
  return select(diagonal_index(x) >= diagonal.to(DType::kI64), x, 0);
});

// A contiguous copy, whose array has the tensor's own shape. SPMD's marks are of such arrays.
INSTEP_LOWER("instep::in_own_shape", [](Value x) {
  context().keep_on_device();
  context().keep_exact(x);
  return x;
});

}  // namespace

TORCH_LIBRARY_FRAGMENT(instep, library) { library.def("in_own_shape(Tensor x) -> Tensor"); }

}  // namespace instep::lower
