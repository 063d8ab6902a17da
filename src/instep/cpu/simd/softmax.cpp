#include "instep/cpu/simd/softmax.h"

#include <algorithm>
#include <cmath>

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {
namespace {

// Sums are taken in blocks, so that the rounding of a long row's stays small.
constexpr int64_t kBlock = 1024;

INSTEP_SIMD float sum(const float* x, int64_t width) {
  double total = 0;
  for (int64_t first = 0; first < width; first += kBlock) {
    const int64_t end = std::min(first + kBlock, width);
    Floats sums = splat(0);
    for (int64_t i = first; i < end; i += kLanes) sums += load(x + i, end - i);
    total += sum_of(sums);
  }
  return static_cast<float>(total);
}

// Returns the sum of exp(x - shift), and writes the terms unless `terms` is null.
INSTEP_SIMD float exponentiate(const float* x, float shift, float* terms, int64_t width) {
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

}  // namespace

void softmax(const float* x, float* y, int64_t width) {
  rescale(y, 1 / exponentiate(x, peak_of(x, width), y, width), width);
}

INSTEP_SIMD void log_softmax(const float* x, float* y, int64_t width) {
  const float peak = peak_of(x, width);
  const float log_total = std::log(exponentiate(x, peak, nullptr, width));
  for (int64_t i = 0; i < width; i += kLanes) {
    store(y + i, load(x + i, width - i) - peak - log_total, width - i);
  }
}

float label_log_probability(const float* x, int64_t width, int64_t label, float grad,
                            float* x_grad) {
  if (label >= width) label = -1;  // Its check has failed, and the step will raise.
  const float peak = peak_of(x, width);
  const float chosen = label < 0 ? 0 : x[label];
  const float total = exponentiate(x, peak, x_grad, width);
  if (x_grad) rescale(x_grad, label < 0 ? 0 / total : -grad / total, width);
  if (label < 0) return 0;
  if (x_grad) x_grad[label] += grad;
  return chosen - peak - std::log(total);
}

INSTEP_SIMD void softmax_backward(const float* grad, const float* y, float* x_grad, int64_t width) {
  const float expected = dot(grad, y, width);
  for (int64_t i = 0; i < width; i += kLanes) {
    store(x_grad + i, load(y + i, width - i) * (load(grad + i, width - i) - expected), width - i);
  }
}

INSTEP_SIMD void log_softmax_backward(const float* grad, const float* y, float* x_grad,
                                      int64_t width) {
  const Floats factor = splat(-sum(grad, width));
  for (int64_t i = 0; i < width; i += kLanes) {
    store(x_grad + i, fma(exp(load(y + i, width - i)), factor, load(grad + i, width - i)),
          width - i);
  }
}

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
