#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include "instep/cpu/handler.h"

namespace instep::cpu {

// A call made by lower::call_cpu_kernel, with its buffers as CPU tensors.
struct Kernel {
  Kernel(const Invocation& invocation);  // NOLINT(google-explicit-constructor)

  const Invocation& call;
  // Undefined where the lowering passed null.
  c10::SmallVector<at::Tensor, 8> inputs;
  c10::SmallVector<at::Tensor, 3> outputs;
};

// A contiguous matrix with the last dimension of `x` as its rows.
at::Tensor as_rows(const at::Tensor& x);

// How many rows are worth waking a thread for.
int64_t row_grain(const at::Tensor& rows);

}  // namespace instep::cpu
