#pragma once

#include "instep/lower/lowering.h"

namespace instep::lower {

// Lowers any op to a call of PyTorch's own CPU kernel. Its results' shapes must not depend on its
// data. It refuses on a platform that has no CPU kernels.
Values call_library(Context& context);

}  // namespace instep::lower
