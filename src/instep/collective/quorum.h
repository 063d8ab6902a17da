#pragma once

#include <span>

#include "instep/collective/replica.h"

namespace instep::collective {

// For replicas that share a client: either every member returns, or every member throws. A barrier
// alone does not promise that, since one member may give up just as the last arrives, and the
// others would then enter a native collective that aborts the process.
void await_quorum(const Replica& replica, std::span<const int64_t> members);

}  // namespace instep::collective
