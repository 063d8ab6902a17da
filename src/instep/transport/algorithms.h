#pragma once

#include "instep/transport/peers.h"

namespace instep::transport {

// Runs a collective to its end, streaming it through the channels. One thread at a time.
void run(Peers& peers, const Call& call);

}  // namespace instep::transport
