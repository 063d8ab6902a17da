#include "instep/device/fourier.h"

#include <cmath>

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros_like.h>

#include "instep/device/fused.h"

namespace instep::device {
namespace {

// The normalization is none, by the root of the length, or by the length.
at::Tensor transform_pairs(at::Tensor pairs, at::IntArrayRef dims, int64_t normalization,
                           bool is_forward) {
  static const OwnOp transform("instep::fourier_transform");
  double length = 1;
  for (const int64_t dim : dims) {
    length *= static_cast<double>(pairs.size(dim));
    pairs = transform({pairs, dim, is_forward})[0];
  }
  return pairs.mul(std::pow(length, -0.5 * static_cast<double>(normalization))).contiguous();
}

}  // namespace

at::Tensor transform_complex(const at::Tensor& x, at::IntArrayRef dims, int64_t normalization,
                             bool is_forward) {
  return at::view_as_complex(transform_pairs(at::view_as_real(x), dims, normalization, is_forward));
}

at::Tensor transform_real(const at::Tensor& x, at::IntArrayRef dims, int64_t normalization,
                          bool is_one_sided) {
  const int64_t last = dims.back();
  at::Tensor pairs =
      transform_pairs(at::stack({x, at::zeros_like(x)}, -1), last, normalization, true);
  if (is_one_sided) pairs = pairs.narrow(last, 0, x.size(last) / 2 + 1);
  return at::view_as_complex(
      transform_pairs(pairs, dims.slice(0, dims.size() - 1), normalization, true));
}

at::Tensor transform_to_real(const at::Tensor& x, at::IntArrayRef dims, int64_t normalization,
                             int64_t length) {
  const int64_t last = dims.back();
  const at::Tensor half = transform_pairs(at::view_as_real(x).narrow(last, 0, length / 2 + 1),
                                          dims.slice(0, dims.size() - 1), normalization, false);
  // The other half of the spectrum is this one's conjugate, backward.
  const at::Tensor mirrored = half.narrow(last, 1, (length - 1) / 2).flip(last);
  const at::Tensor other = at::stack({mirrored.select(-1, 0), mirrored.select(-1, 1).neg()}, -1);
  return transform_pairs(at::cat({half, other}, last), last, normalization, false)
      .select(-1, 0)
      .clone(at::MemoryFormat::Contiguous);
}

}  // namespace instep::device
