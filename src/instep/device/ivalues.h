#pragma once

// The tensors among an op's arguments or results, those in lists included.

#include <span>

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

namespace instep::device {

template <class Function>
void for_each_tensor(std::span<const c10::IValue> values, const Function& function) {
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) function(value.toTensor());
    if (value.isList()) for_each_tensor(value.toListRef(), function);
  }
}

template <class Function>
c10::IValue map_tensors(const c10::IValue& value, const Function& function) {
  if (value.isTensor() && value.toTensor().defined()) return function(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef())
    list.push_back(map_tensors(element, function));
  return list;
}

}  // namespace instep::device
