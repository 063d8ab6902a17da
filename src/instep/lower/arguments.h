#pragma once

#include <span>
#include <vector>

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

#include "instep/base/key.h"

namespace instep::lower {

// How a lowering takes a Python number.
enum class Role : uint8_t {
  // As part of the signature, so another value is another program.
  kConstant,
  // As an input of the program. A default that the caller left alone is still a constant.
  kInput,
  // As an input, unless it is one of the few powers that have a faster formula.
  kExponent,
  // A list of integers, as constants until the op has seen it change, and from then on as inputs.
  kSteady,
};

// A call's arguments, sorted into the signature and the data. Making one is on every op's path.
struct Arguments {
  // An argument, or one element of a list of tensors.
  struct Item {
    enum class Kind : uint8_t { kOther, kTensor, kNumber };
    Kind kind = Kind::kOther;
    // Into `tensors` or `numbers`.
    int index = 0;
  };

  Arguments(const c10::FunctionSchema& schema, std::span<const Role> roles,
            std::span<const c10::IValue> values, bool has_steady_changed);

  const c10::FunctionSchema& schema;
  std::span<const c10::IValue> values;

  // Those on the device. Tensors of rank 0 on the CPU count as numbers.
  c10::SmallVector<const at::Tensor*, 6> tensors;
  c10::SmallVector<c10::Scalar, 4> numbers;
  c10::SmallVector<Item, 12> items;
  c10::SmallVector<int, 12> first_item;
  std::optional<at::Generator> generator;
  // All that a lowering can see, except where the tensors lie in their storages.
  Key signature;
  // Stands for the constants whose role is kSteady, without the signs that a derivative flips.
  Key steady;
  // False if some argument is of a kind that programs cannot take.
  bool is_lowerable = true;

 private:
  void add(const c10::IValue& value);
  void add_tensor(const at::Tensor& tensor);
  void add_steady(const c10::IValue& list, bool has_changed);
  void add_number(const c10::Scalar& number);
};

// Whether an op's schema says that it writes to this argument.
inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

}  // namespace instep::lower
