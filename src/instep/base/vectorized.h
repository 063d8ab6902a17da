#pragma once

// Compiles a loop for several instruction sets; the loader picks the processor's best.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define INSTEP_VECTORIZED [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]
#else
#define INSTEP_VECTORIZED
#endif
