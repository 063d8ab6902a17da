#pragma once

#include <chrono>
#include <memory>

#include <c10/util/intrusive_ptr.h>

#include "instep/transport/shared_memory.h"

namespace c10d {
class Backend;
}

namespace instep::transport {

// A channel to a replica on another host. `gloo` spans all replicas, with ordinals for ranks. The
// peer counts as lost once it has been silent for `patience`.
std::unique_ptr<Channel> gloo_channel(const c10::intrusive_ptr<c10d::Backend>& gloo,
                                      std::shared_ptr<Segment> own, int peer,
                                      std::chrono::duration<double> patience);

}  // namespace instep::transport
