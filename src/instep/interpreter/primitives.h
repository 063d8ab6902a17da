#pragma once

#include <string_view>

#include "instep/hlo/type.h"

namespace instep::interpreter {

// An elementwise op on `count` neighbouring elements. The result may be one of the operands.
using Primitive = void (*)(const void* const* operands, void* result, int64_t count);
// Reduces each of `rows` neighbouring rows, in an order that only `length` decides.
using Fold = void (*)(const void* elements, void* results, int64_t rows, int64_t length);

// These are null where there is none. An op is known by its name in StableHLO, and a comparison by
// its direction. Each gives the bits that XLA does.
Primitive exact_primitive(std::string_view op, hlo::DType operands);
Primitive conversion(hlo::DType from, hlo::DType to);
Fold fold_for(std::string_view op, hlo::DType dtype);

// One whose last bits differ among implementations, such as exp.
struct Approximation {
  Primitive primitive = nullptr;
  // Each call then costs as much as a thousand elements do.
  bool calls_libtorch = false;
};

Approximation approximation(std::string_view op, hlo::DType dtype);

}  // namespace instep::interpreter
