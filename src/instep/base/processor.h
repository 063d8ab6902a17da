#pragma once

#include <cstdint>
#include <cstdlib>
#include <string_view>

namespace instep {

enum class InstructionSet : uint8_t { kNone, kAvx2, kAvx512 };

// The build of cpu/simd that was measured to win on this kind of processor, if any. PyTorch's
// ATEN_CPU_CAPABILITY limits it, as it limits PyTorch's own kernels. INSTEP_TUNED_KERNELS
// asks for the widest that runs at all, so that any processor can test them.
inline InstructionSet tuned_instruction_set() {
  static const InstructionSet chosen = [] {
    const char* const variable = std::getenv("ATEN_CPU_CAPABILITY");
    const std::string_view limit = variable ? variable : "";
    const bool is_forced = std::getenv("INSTEP_TUNED_KERNELS") != nullptr;
    if (!(is_forced || __builtin_cpu_is("amd")) || !__builtin_cpu_supports("avx2") ||
        !__builtin_cpu_supports("fma") || limit == "default") {
      return InstructionSet::kNone;
    }
    // Zen 4 runs a 512-bit instruction as two halves, and gains nothing.
    const bool is_wide =
        __builtin_cpu_supports("avx512f") && (is_forced || !__builtin_cpu_is("amdfam19h"));
    return is_wide && limit != "avx2" ? InstructionSet::kAvx512 : InstructionSet::kAvx2;
  }();
  return chosen;
}

}  // namespace instep
