#pragma once

namespace instep {

// Whether this is the kind of processor on which the kernels in cpu/avx2 were measured to win.
inline bool prefers_avx2_kernels() {
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx2") &&
         __builtin_cpu_supports("fma") && !__builtin_cpu_supports("avx512f");
}

}  // namespace instep
