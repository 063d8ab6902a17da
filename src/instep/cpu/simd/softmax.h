#pragma once

#include "instep/cpu/simd/simd.h"

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {

// Each works on one contiguous row.
void softmax(const float* x, float* y, int64_t width);
void log_softmax(const float* x, float* y, int64_t width);
float label_log_probability(const float* x, int64_t width, int64_t label, float grad,
                            float* x_grad);
void softmax_backward(const float* grad, const float* y, float* x_grad, int64_t width);
void log_softmax_backward(const float* grad, const float* y, float* x_grad, int64_t width);

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
