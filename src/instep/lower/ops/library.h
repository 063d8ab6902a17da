#pragma once

#include "instep/lower/lowering.h"

namespace instep::lower {

// Lowers any op to a call of PyTorch's own CPU kernel. Its results' shapes must not depend on its
// data. It refuses on a platform that has no CPU kernels.
Values call_library(Context& context);
// Likewise, in place of a lowering that has checked the arguments and made contiguous results. That
// saves running the op to find their types.
Values by_library(const Values& lowered);

}  // namespace instep::lower
