#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include "instep/cpu/handler.h"
#include "instep/cpu/tuned/matrix.h"

namespace instep::cpu {

// A call made by lower::call_cpu_kernel, with its buffers as CPU tensors.
struct Kernel {
  Kernel(const Invocation& invocation);  // NOLINT(google-explicit-constructor)

  at::IntArrayRef list(std::string_view name) const {
    const auto values = call.array(name);
    return {values.data(), values.size()};
  }

  const Invocation& call;
  // Undefined where the lowering passed null.
  c10::SmallVector<at::Tensor, 8> inputs;
  c10::SmallVector<at::Tensor, 4> outputs;
};

// Whether the kernels in tuned/ can take this tensor on this processor.
bool suits_tuned_kernels(const at::Tensor& x);

// These are for a tensor that they can take.
Format format_of(const at::Tensor& x);
// Null for an undefined one.
inline Elements elements_of(const at::Tensor& x) {
  return x.defined() ? Elements(x.data_ptr(), format_of(x)) : Elements();
}
// A contiguous float32 copy, unless it is one. An undefined tensor stays so.
at::Tensor as_floats(const at::Tensor& x);

// The offsets along one dimension. A negative `dim` counts from the end.
tuned::Table offsets_along(const at::Tensor& x, int64_t dim);

// The data of a float32 tensor. Null for an undefined one.
inline float* floats(const at::Tensor& x) {
  return x.defined() ? static_cast<float*>(x.data_ptr()) : nullptr;
}

// The last two dimensions of a tensor, for each index of those before them.
class Matrices {
 public:
  explicit Matrices(const at::Tensor& x)
      : data_(elements_of(x)),
        stride_(x.dim() > 2 ? x.stride(0) : 0),
        rows_(offsets_along(x, -2)),
        columns_(offsets_along(x, -1)) {}

  tuned::Matrix at(int64_t offset) const { return {data_ + offset, rows_, columns_}; }
  // By the first dimension, if there are three.
  tuned::Matrix operator[](int64_t index) const { return at(index * stride_); }

 private:
  Elements data_;
  int64_t stride_;
  tuned::Table rows_;
  tuned::Table columns_;
};

// A contiguous float32 vector, full of `value` if the parameter is undefined.
at::Tensor or_filled(const at::Tensor& parameter, int64_t size, float value);

// A contiguous matrix with the last dimension of `x` as its rows. It may borrow the memory of `x`.
at::Tensor as_rows(const at::Tensor& x);

// How many rows are worth waking a thread for.
int64_t row_grain(const at::Tensor& rows);

}  // namespace instep::cpu
