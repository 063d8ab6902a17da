#pragma once

#include <string>

#include "instep/hlo/function.h"

namespace instep::hlo {

// All that follows the name in a `func.func`, in MLIR's generic form.
std::string definition_of(const Function& function);

std::string i64_attribute(int64_t value);
// For dimensions in their order in memory.
std::string layout_attribute(const Dims& order);
std::string array_attribute(std::span<const int64_t> values);
// A matrix of i64, given in row-major order.
std::string matrix_attribute(std::span<const int64_t> values, int64_t columns);

}  // namespace instep::hlo
