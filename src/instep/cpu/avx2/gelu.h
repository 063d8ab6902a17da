#pragma once

#include <cstdint>

namespace instep::cpu::avx2 {

void gelu(const float* x, float* y, int64_t count);
void gelu_backward(const float* grad, const float* x, float* x_grad, int64_t count);

}  // namespace instep::cpu::avx2
