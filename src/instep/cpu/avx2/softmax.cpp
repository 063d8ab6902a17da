#include "instep/cpu/avx2/softmax.h"

#include <algorithm>
#include <cmath>

#include "instep/cpu/avx2/simd.h"

namespace instep::cpu::avx2 {
namespace {

// Sums are taken in blocks, so that the rounding of a long row's stays small.
constexpr int64_t kBlock = 1024;

INSTEP_AVX2 float sum(const float* x, int64_t width) {
  double total = 0;
  for (int64_t first = 0; first < width; first += kBlock) {
    const int64_t end = std::min(first + kBlock, width);
    Floats sums = splat(0);
    for (int64_t i = first; i < end; i += kLanes) sums += load(x + i, end - i);
    total += sum_of(sums);
  }
  return static_cast<float>(total);
}

}  // namespace

INSTEP_AVX2 float peak_of(const float* x, int64_t width) {
  Floats peaks = splat(-kInfinity);
  for (int64_t i = 0; i < width; i += kLanes) {
    peaks = _mm256_max_ps(keep_first(load(x + i, width - i), width - i, -kInfinity), peaks);
  }
  return max_of(peaks);
}

INSTEP_AVX2 float exponentiate(const float* x, float shift, float* terms, int64_t width) {
  double total = 0;
  for (int64_t first = 0; first < width; first += kBlock) {
    const int64_t end = std::min(first + kBlock, width);
    Floats sums = splat(0);
    for (int64_t i = first; i < end; i += kLanes) {
      const Floats term = keep_first(exp(load(x + i, end - i) - shift), end - i, 0);
      if (terms) store(terms + i, term, end - i);
      sums += term;
    }
    total += sum_of(sums);
  }
  return static_cast<float>(total);
}

INSTEP_AVX2 float dot(const float* a, const float* b, int64_t width) {
  Floats sums = splat(0);
  for (int64_t i = 0; i < width; i += kLanes) {
    sums = fma(load(a + i, width - i), load(b + i, width - i), sums);
  }
  return sum_of(sums);
}

INSTEP_AVX2 void rescale(float* x, float factor, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes) {
    store(x + i, load(x + i, width - i) * factor, width - i);
  }
}

void softmax(const float* x, float* y, int64_t width) {
  rescale(y, 1 / exponentiate(x, peak_of(x, width), y, width), width);
}

INSTEP_AVX2 void log_softmax(const float* x, float* y, int64_t width) {
  const float peak = peak_of(x, width);
  const float log_total = std::log(exponentiate(x, peak, nullptr, width));
  for (int64_t i = 0; i < width; i += kLanes) {
    store(y + i, load(x + i, width - i) - peak - log_total, width - i);
  }
}

INSTEP_AVX2 void softmax_backward(const float* grad, const float* y, float* x_grad, int64_t width) {
  const float expected = dot(grad, y, width);
  for (int64_t i = 0; i < width; i += kLanes) {
    store(x_grad + i, load(y + i, width - i) * (load(grad + i, width - i) - expected), width - i);
  }
}

INSTEP_AVX2 void log_softmax_backward(const float* grad, const float* y, float* x_grad,
                                      int64_t width) {
  const Floats factor = splat(-sum(grad, width));
  for (int64_t i = 0; i < width; i += kLanes) {
    store(x_grad + i, fma(exp(load(y + i, width - i)), factor, load(grad + i, width - i)),
          width - i);
  }
}

}  // namespace instep::cpu::avx2
