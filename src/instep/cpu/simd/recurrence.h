#pragma once

#include "instep/cpu/simd/simd.h"
#include "instep/cpu/tuned/recurrence.h"

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {

void recur(const Recurrence& layer, const float* inputs, const float* bias, float* outputs);
void recur_backward(const Recurrence& layer, const float* output_grads, float* input_grads,
                    float* gate_grads);

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
