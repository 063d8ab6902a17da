#pragma once

#include "instep/lower/lowering.h"

namespace instep::lower {

// Lowers any op to a call of PyTorch's own CPU kernel. Its results' shapes must not depend on its
// data. It refuses on a platform that has no CPU kernels.
Values call_library(Context& context);
// Likewise, in place of a lowering that has checked the arguments and made contiguous results. That
// saves running the op to find their types. `rule` is that of call_cpu_kernel.
Values by_library(const Values& lowered, std::string_view rule = "");

// PyTorch's kernel on the CPU platform, which is faster there, and `formula` elsewhere. All its
// numbers must be constants.
Lowering off_the_cpu(Lowering formula);

#define INSTEP_LOWER_OFF_CPU(name, ...) \
  INSTEP_DECLARE_LOWERING(name, off_the_cpu(lowering_of(+(__VA_ARGS__))))

}  // namespace instep::lower
