#include "instep/lower/dtype.h"

#include <algorithm>
#include <array>

namespace instep::lower {
namespace {

// In the order of hlo::DType.
constexpr std::array kScalarTypes{
    c10::kBool,   c10::kChar,   c10::kShort, c10::kInt,      c10::kLong,  c10::kByte,  c10::kUInt16,
    c10::kUInt32, c10::kUInt64, c10::kHalf,  c10::kBFloat16, c10::kFloat, c10::kDouble};

}  // namespace

std::optional<hlo::DType> find_dtype(c10::ScalarType type) {
  const auto* found = std::ranges::find(kScalarTypes, type);
  if (found == kScalarTypes.end()) return std::nullopt;
  return static_cast<hlo::DType>(found - kScalarTypes.begin());
}

hlo::DType dtype_of(c10::ScalarType type) {
  if (const auto dtype = find_dtype(type)) return *dtype;
  throw hlo::RuleError(text("programs do not compute in ", type));
}

c10::ScalarType scalar_type_of(hlo::DType dtype) {
  return kScalarTypes.at(static_cast<size_t>(dtype));
}

}  // namespace instep::lower
