#pragma once

#include "instep/cpu/simd/simd.h"
#include "instep/cpu/tuned/convolution.h"

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {

extern const Convolution::Method kByWinograd;

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
