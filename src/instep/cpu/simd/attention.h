#pragma once

#include "instep/cpu/simd/simd.h"
#include "instep/cpu/tuned/attention.h"

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {

void attend(const Attention& attention);
void attend_backward(const Attention& attention);

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
