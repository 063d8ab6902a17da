#pragma once

#include "instep/cpu/simd/simd.h"
#include "instep/cpu/tuned/attention.h"

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {

void survey(MaskRow mask, int64_t keys, bool is_whole, Sight* sights);

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
