#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "instep/base/vectorized.h"
#include "instep/cpu/kernel.h"
#include "instep/cpu/staging.h"

namespace instep::cpu {
namespace {

struct Moments {
  float mean;
  // The reciprocal of the standard deviation.
  float scale;
};

// OpenMP's reduction would end by adding its lanes one after another, which takes longer than a
// short row does.
[[gnu::always_inline]] inline float mean_over(int64_t width, const auto& term) {
  constexpr int64_t kLanes = 16;
  std::array<float, kLanes> sums{};
  const int64_t whole = width / kLanes * kLanes;
  for (int64_t first = 0; first < whole; first += kLanes) {
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLanes; ++i) sums[i] += term(first + i);
  }
#pragma GCC unroll 4
  for (int64_t half = kLanes / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < half; ++i) sums[i] += sums[half + i];
  }
  float total = sums[0];
  for (int64_t i = whole; i < width; ++i) total += term(i);
  return total / static_cast<float>(width);
}

// The row is in the cache after the first pass, so the exact two-pass variance costs little.
INSTEP_VECTORIZED Moments normalize(const float* x, const float* weight, const float* bias,
                                    float* y, int64_t width, float epsilon) {
  const float mean = mean_over(width, [=](int64_t i) { return x[i]; });
  const float variance = mean_over(width, [=](int64_t i) { return (x[i] - mean) * (x[i] - mean); });
  const float scale = 1 / std::sqrt(variance + epsilon);
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) y[i] = (x[i] - mean) * scale * weight[i] + bias[i];
  return {.mean = mean, .scale = scale};
}

INSTEP_VECTORIZED void differentiate(const float* grad, const float* x, const float* weight,
                                     Moments moments, int64_t width, float* x_grad,
                                     float* weight_grad, float* bias_grad) {
  const float mean = moments.mean;
  const float scale = moments.scale;
  const float total = mean_over(width, [=](int64_t i) { return grad[i] * weight[i]; });
  const float along_x =
      mean_over(width, [=](int64_t i) { return grad[i] * weight[i] * ((x[i] - mean) * scale); });
#pragma omp simd
  for (int64_t i = 0; i < width; ++i) {
    const float unit = (x[i] - mean) * scale;
    weight_grad[i] += grad[i] * unit;
    bias_grad[i] += grad[i];
    x_grad[i] = (grad[i] * weight[i] - total - unit * along_x) * scale;
  }
}

// In pairs, so that the rounding grows with the logarithm of the count. It overwrites the rows.
INSTEP_VECTORIZED void add_up(float* rows, int64_t count, int64_t width, float* total) {
  for (; count > 1; count -= count / 2) {
    const float* const later = rows + (count - count / 2) * width;
#pragma omp simd
    for (int64_t i = 0; i < count / 2 * width; ++i) rows[i] += later[i];
  }
  std::copy_n(rows, width, total);
}

void layer_norm(const Kernel& kernel) {
  const at::Tensor rows = as_rows(kernel.inputs[0]);
  const int64_t width = rows.size(1);
  const at::Tensor weight = or_filled(kernel.inputs[1], width, 1);
  const at::Tensor bias = or_filled(kernel.inputs[2], width, 0);
  const auto epsilon = static_cast<float>(kernel.call.attribute<double>("epsilon"));
  kernel.call.parallel_for(rows.size(0), row_grain(rows), [&](int64_t begin, int64_t end) {
    const Stage x(elements_of(rows), width);
    const Stage y(elements_of(kernel.outputs[0]), width);
    const std::array parameters{floats(weight), floats(bias)};
    float* const means = floats(kernel.outputs[1]);
    float* const scales = floats(kernel.outputs[2]);
    for (int64_t row = begin; row < end; ++row) {
      y.write(row * width, width, [&](float* out) {
        const Moments moments = normalize(x.read(row * width, width), parameters[0], parameters[1],
                                          out, width, epsilon);
        means[row] = moments.mean;
        scales[row] = moments.scale;
      });
    }
  });
}

void layer_norm_backward(const Kernel& kernel) {
  const at::Tensor grads = as_rows(kernel.inputs[0]);
  const at::Tensor rows = as_rows(kernel.inputs[1]);
  const at::Tensor means = kernel.inputs[2].contiguous();
  const at::Tensor scales = kernel.inputs[3].contiguous();
  const int64_t count = rows.size(0);
  const int64_t width = rows.size(1);
  const at::Tensor weight = or_filled(kernel.inputs[4], width, 1);
  // Fixed blocks of rows have their own sums, so the bits do not depend on the number of threads.
  constexpr int64_t kBlock = 64;
  const int64_t blocks = (count + kBlock - 1) / kBlock;
  std::vector<float> sums(2 * blocks * width);
  kernel.call.parallel_for(
      blocks, row_grain(rows) / kBlock + 1,
      [&, weight = floats(weight), mean = floats(means), scale = floats(scales)](int64_t begin,
                                                                                 int64_t end) {
        const Stage grad(elements_of(grads), width);
        const Stage x(elements_of(rows), width);
        const Stage x_grad(elements_of(kernel.outputs[0]), width);
        for (int64_t row = begin * kBlock; row < std::min(end * kBlock, count); ++row) {
          float* const weight_grad = &sums[row / kBlock * width];
          x_grad.write(row * width, width, [&](float* out) {
            differentiate(grad.read(row * width, width), x.read(row * width, width), weight,
                          {.mean = mean[row], .scale = scale[row]}, width, out, weight_grad,
                          weight_grad + blocks * width);
          });
        }
      });
  for (const int part : {0, 1}) {
    add_up(&sums[part * blocks * width], blocks, width, floats(kernel.outputs[1 + part]));
  }
}

INSTEP_CPU_HANDLER("layer_norm", layer_norm);
INSTEP_CPU_HANDLER("layer_norm_backward", layer_norm_backward);

}  // namespace
}  // namespace instep::cpu
