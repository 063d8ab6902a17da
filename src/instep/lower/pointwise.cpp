#include "instep/lower/pointwise.h"

#include <algorithm>
#include <array>

#include <ATen/core/Tensor.h>
#include <ATen/native/TypeProperties.h>
#include <c10/core/DefaultDtype.h>

namespace instep::lower {
namespace {

bool is_condition(const c10::Argument& argument) {
  return argument.name() == "condition" || argument.name() == "mask";
}

// A coefficient such as `alpha` takes the operands' dtype, and has no say in it.
bool is_operand_name(const std::string& name) {
  constexpr std::array kOperandNames{"self", "other", "exponent", "min", "max", "x", "n"};
  return std::ranges::count(kOperandNames, name) > 0;
}

c10::ScalarType common_type(const Arguments& arguments) {
  at::native::ResultTypeState state;
  for (size_t i = 0; i < arguments.values.size(); ++i) {
    const c10::IValue& value = arguments.values[i];
    const c10::Argument& argument = arguments.schema.arguments()[i];
    if (value.isTensor() && !is_condition(argument)) {
      state = at::native::update_result_type_state(value.toTensor(), state);
    } else if (value.isScalar() && is_operand_name(argument.name())) {
      state = at::native::update_result_type_state(value.toScalar(), state);
    }
  }
  return at::native::result_type(state);
}

// Whether `inner` should lie inside `outer`: the first tensor that tells them apart decides.
std::optional<bool> lies_inside(const Arguments& arguments, int64_t rank, int64_t inner,
                                int64_t outer) {
  for (const at::Tensor* tensor : arguments.tensors) {
    const auto stride = [&](int64_t dim) {
      dim -= rank - tensor->dim();
      return dim < 0 || tensor->size(dim) == 1 ? 0 : tensor->stride(dim);
    };
    if (stride(inner) == 0 || stride(outer) == 0 || stride(inner) == stride(outer)) continue;
    return stride(inner) < stride(outer);
  }
  return std::nullopt;
}

}  // namespace

Pointwise::Pointwise(Context& context, Promotion promotion)
    : context_(context),
      promotion_(promotion),
      common_(dtype_of(common_type(context.arguments()))) {
  if (promotion == Promotion::kLogical) common_ = DType::kBool;
  if (promotion == Promotion::kToFloat && !is_float(common_)) {
    common_ = dtype_of(c10::get_default_dtype_as_scalartype());
  }
  require(promotion != Promotion::kFloatOnly || is_float(common_), "expected floats");
  computed_ = promotion == Promotion::kExact ? common_ : arithmetic_dtype(common_);
}

Value Pointwise::operand(size_t argument) const {
  if (context_.is_number(argument)) {
    const Number number = context_.number(argument);
    require(is_float(common_) || promotion_ == Promotion::kLogical ||
                !c10::isFloatingType(number.type()),
            "a float coefficient for integers");
    return number.to(computed_);
  }
  const Value x = context_.tensor(argument);
  return x ? convert(convert(x, common_), computed_) : x;
}

Value Pointwise::finish(Value result) const {
  Shape shape;
  for (const at::Tensor* tensor : context_.arguments().tensors) {
    shape = broadcast_shapes(shape, tensor->sizes().vec());
  }
  result = broadcast_to(result, shape);
  if (promotion_ != Promotion::kExact && result.dtype() == computed_) {
    result = common_ == computed_ ? context_.seal(result) : convert(result, common_);
  }
  return stored_like_inputs(result);
}

Value divide(Value a, Value b) {
  return a / context().seal(broadcast_to(b, broadcast_shapes(a.shape(), b.shape())));
}

Value stored_like_inputs(Value result) {
  // An insertion sort from the innermost dimension, which steps over pairs that nobody orders.
  Dims order = dim_range(0, result.rank());
  for (int64_t next = result.rank() - 2; next >= 0; --next) {
    int64_t place = next;
    for (int64_t other = next + 1; other < result.rank(); ++other) {
      const auto inside =
          lies_inside(context().arguments(), result.rank(), order[place], order[other]);
      if (!inside) continue;
      if (!*inside) break;
      std::swap(order[place], order[other]);
      place = other;
    }
  }
  return context().stored_in_order(result, std::move(order));
}

}  // namespace instep::lower
