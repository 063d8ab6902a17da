#pragma once

#include "instep/transport/peers.h"

namespace instep::transport {

// Runs a Kind::kExchange. All its messages advance together, so two replicas may each send to the
// other. Between one pair, they are matched in order.
void exchange(Peers& peers, const Call& call);

}  // namespace instep::transport
