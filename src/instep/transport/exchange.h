#pragma once

#include "instep/transport/peers.h"

namespace instep::transport {

// What the sender and the receiver of an array must agree on.
struct Label {
  hlo::DType dtype{};
  int64_t count = 0;
  int64_t tag = 0;

  bool operator==(const Label&) const = default;
  uint64_t signature() const;
};

// Runs a Kind::kExchange. All its messages advance together, so two replicas may each send to the
// other. Between one pair, they are matched in order.
void exchange(Peers& peers, const Call& call);

std::string unmatched_by_self(const Call& call, int ordinal);

}  // namespace instep::transport
