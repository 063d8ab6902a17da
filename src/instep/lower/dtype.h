#pragma once

#include <optional>

#include <ATen/core/TensorBase.h>
#include <c10/core/ScalarType.h>

#include "instep/base/processor.h"
#include "instep/hlo/type.h"

namespace instep::lower {

// Nothing for the dtypes that programs do not compute in (complex, 8-bit floats). The device stores
// those as bytes, and their ops run on the CPU.
std::optional<hlo::DType> find_dtype(c10::ScalarType type);
// Throws RuleError for those.
hlo::DType dtype_of(c10::ScalarType type);
c10::ScalarType scalar_type_of(hlo::DType dtype);

inline hlo::Type type_of(const at::TensorBase& tensor) {
  return {dtype_of(tensor.scalar_type()), tensor.sizes().vec()};
}

// Whether the kernels in cpu/simd run on this processor, and take such elements.
inline bool has_tuned_kernels_for(c10::ScalarType type) {
  return has_tuned_kernels() && hlo::float_format(find_dtype(type).value_or(hlo::DType::kU8));
}

// Eager PyTorch computes with 16-bit floats in float32, and rounds once.
constexpr hlo::DType arithmetic_dtype(hlo::DType dtype) {
  return dtype == hlo::DType::kF16 || dtype == hlo::DType::kBF16 ? hlo::DType::kF32 : dtype;
}

}  // namespace instep::lower
