// The one Fourier transform, of which device/complex.cpp makes all of PyTorch's.

#include <ATen/ops/_fft_c2c.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>
#include <torch/library.h>

#include "instep/hlo/division.h"
#include "instep/hlo/syntax.h"
#include "instep/lower/arrays.h"
#include "instep/lower/ops/library.h"

namespace instep::lower {
namespace {

// The last dimension of `pairs` holds the two parts. Neither direction divides by the length.
Value fourier_transform(Value pairs, int64_t dim, bool is_forward) {
  const int64_t last = pairs.rank() - 1;
  require(dim >= 0 && dim < last && pairs.size(last) == 2 && pairs.count() > 0 &&
              is_float(pairs.dtype()) && !is_half(pairs.dtype()),
          "unsuitable operands");
  pairs = move_dim(pairs, dim, last - 1);
  const Type part{pairs.dtype(), pick(pairs.shape(), dim_range(0, last))};
  const Type whole{part.dtype == DType::kF32 ? DType::kComplex64 : DType::kComplex128, part.shape};
  // With its parts swapped before and after, the transform runs backward.
  const auto in_order = [&](Value real, Value imaginary) {
    return is_forward ? Values{real, imaginary} : Values{imaginary, real};
  };
  const auto given = [&](int64_t i) {
    return reshape(slice_dim(pairs, last, i, i + 1), part.shape);
  };
  const Values spectrum = context().emit(
      "stablehlo.fft", context().emit("stablehlo.complex", in_order(given(0), given(1)), {whole}),
      {whole},
      verbatim("fft_type = #stablehlo<fft_type FFT>, fft_length = " +
               array_attribute(Shape{part.shape.back()})));
  const std::string batch = letters_for(last, last - 1);
  if (context().is_partitioned()) context().divide_by(batch + "->" + batch);
  const Value real = context().emit("stablehlo.real", spectrum, {part})[0];
  const Value imaginary = context().emit("stablehlo.imag", spectrum, {part})[0];
  return move_dim(coordinates(in_order(real, imaginary)), last - 1, dim);
}

at::Tensor fourier_transform_on_cpu(const at::Tensor& pairs, int64_t dim, bool is_forward) {
  const at::Tensor numbers = at::view_as_complex(pairs.clone(at::MemoryFormat::Contiguous));
  return at::view_as_real(at::_fft_c2c(numbers, {dim}, /*normalization=*/0, is_forward))
      .contiguous();
}

INSTEP_LOWER_OFF_CPU("instep::fourier_transform", fourier_transform);

}  // namespace

TORCH_LIBRARY_FRAGMENT(instep, library) {
  library.def("fourier_transform(Tensor pairs, int dim, bool is_forward) -> Tensor");
  library.impl("fourier_transform", c10::DispatchKey::CPU, fourier_transform_on_cpu);
}

}  // namespace instep::lower
