#pragma once

namespace instep::cpu::avx2 {

// Whether this is the kind of processor on which these kernels were measured to beat libtorch's.
inline bool suits_processor() {
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx2") &&
         __builtin_cpu_supports("fma") && !__builtin_cpu_supports("avx512f");
}

}  // namespace instep::cpu::avx2
