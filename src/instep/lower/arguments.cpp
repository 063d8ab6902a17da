#include "instep/lower/arguments.h"

#include <algorithm>
#include <array>
#include <bit>

#include <ATen/core/Tensor.h>
#include <c10/core/DefaultDtype.h>

namespace instep::lower {
namespace {

// Tags keep arguments of different kinds from giving the same words.
enum Tag : uint8_t { kNone, kTensor, kHostTensor, kNumber, kBool, kInt, kDouble, kString, kList };

// Some of eager's ops refuse more.
constexpr int64_t kMostDims = 64;

bool stays_constant(Role role, const c10::Argument& argument, const c10::IValue& value) {
  if (role == Role::kConstant) return true;
  if (role == Role::kExponent) {
    constexpr std::array kFastPowers{-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 3.0, 4.0};
    return std::ranges::count(kFastPowers, value.toScalar().toDouble()) > 0;
  }
  // Only an integer default counts: a float that passes through 1.0 must not change the program.
  const auto& fallback = argument.default_value();
  return value.isInt() && fallback && fallback->isInt() && fallback->toInt() == value.toInt();
}

}  // namespace

Arguments::Arguments(const c10::FunctionSchema& schema, std::span<const Role> roles,
                     std::span<const c10::IValue> values, bool has_steady_changed)
    : schema(schema), values(values) {
  signature.reserve(64);
  signature.push_back(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
  for (size_t i = 0; i < values.size(); ++i) {
    const c10::IValue& value = values[i];
    first_item.push_back(static_cast<int>(items.size()));
    const bool is_number = value.isDouble() || value.isInt() || value.isBool();
    const Role role = i < roles.size() ? roles[i] : Role::kConstant;
    if (role == Role::kSteady) {
      add_steady(value, has_steady_changed);
    } else if (is_number && !stays_constant(role, schema.arguments()[i], value)) {
      signature.push_back(kNumber);
      add_number(value.toScalar());
    } else {
      add(value);
    }
  }
  first_item.push_back(static_cast<int>(items.size()));
}

void Arguments::add(const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) return add_tensor(value.toTensor());
  if (value.isList()) {
    signature.insert(signature.end(), {kList, std::ssize(value.toListRef())});
    for (const c10::IValue& element : value.toListRef()) add(element);
    return;
  }
  items.emplace_back();
  if (value.isInt()) {
    signature.insert(signature.end(), {kInt, value.toInt()});
  } else if (value.isBool()) {
    signature.insert(signature.end(), {kBool, value.toBool() ? 1 : 0});
  } else if (value.isDouble()) {
    signature.insert(signature.end(), {kDouble, std::bit_cast<int64_t>(value.toDouble())});
  } else if (value.isString()) {
    const std::string_view words = value.toStringView();
    signature.insert(signature.end(), {kString, std::ssize(words)});
    signature.insert(signature.end(), words.begin(), words.end());
  } else {
    signature.push_back(kNone);
    if (value.isGenerator()) generator = value.toGenerator();
    is_lowerable &= value.isNone() || value.isTensor() || value.isDevice() || value.isGenerator();
  }
}

void Arguments::add_tensor(const at::Tensor& tensor) {
  if (!tensor.is_xla()) {
    // As on CUDA, a fused optimizer's rate may have dimensions.
    const bool is_single =
        tensor.dim() == 0 || (tensor.numel() == 1 && schema.overload_name() == "tensor_lr");
    const bool is_number = tensor.is_cpu() && is_single && !tensor.is_complex();
    is_lowerable &= is_number;
    if (!is_number) return;
    signature.insert(signature.end(), {kHostTensor, static_cast<int64_t>(tensor.scalar_type()),
                                       tensor.unsafeGetTensorImpl()->is_wrapped_number() ? 1 : 0});
    return add_number(tensor.item());
  }
  is_lowerable &= !tensor.is_conj() && !tensor.is_neg() && tensor.dim() <= kMostDims;
  items.push_back({.kind = Item::Kind::kTensor, .index = static_cast<int>(tensors.size())});
  tensors.push_back(&tensor);
  signature.insert(signature.end(),
                   {kTensor, static_cast<int64_t>(tensor.scalar_type()), tensor.dim()});
  signature.insert(signature.end(), tensor.sizes().begin(), tensor.sizes().end());
  signature.insert(signature.end(), tensor.strides().begin(), tensor.strides().end());
}

void Arguments::add_steady(const c10::IValue& list, bool has_changed) {
  if (!has_changed) {
    for (const c10::IValue& element : list.toListRef())
      steady.push_back(element.toInt() < 0 ? -(element.toInt() + 1) : element.toInt() - 1);
    return add(list);
  }
  signature.insert(signature.end(), {kNumber, std::ssize(list.toListRef())});
  for (const c10::IValue& element : list.toListRef()) add_number(element.toScalar());
}

void Arguments::add_number(const c10::Scalar& number) {
  signature.push_back(static_cast<int64_t>(number.type()));
  items.push_back({.kind = Item::Kind::kNumber, .index = static_cast<int>(numbers.size())});
  numbers.push_back(number);
}

}  // namespace instep::lower
