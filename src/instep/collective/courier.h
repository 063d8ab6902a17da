#pragma once

#include <deque>
#include <map>

#include "instep/collective/collective.h"
#include "instep/transport/matchmaker.h"

namespace instep::collective {

// Sends and receives of device tensors, for a replica in lockstep. Each array goes from device to
// device in a program that the two run alone.
class Courier {
 public:
  explicit Courier(const Replica& replica) : replica_(replica) {}

  // Returns what it receives.
  Tensors exchange(const Collective& collective, const Tensors& sent);

 private:
  using Matchmaker = transport::Matchmaker;

  struct Delivery {
    at::Tensor flat;
    transport::Label label;
    transport::MessageHeader offer;
  };

  // Those for which too few arrays have arrived.
  std::vector<Matchmaker::Wish> unmet(const std::vector<Matchmaker::Wish>& receives);
  at::Tensor carry(const Collective& exchange, const at::Tensor& flat, int64_t source,
                   int64_t target) const;

  const Replica& replica_;
  // By sender. Some may not have been asked for yet.
  std::map<int, std::deque<Delivery>> arrived_;
};

}  // namespace instep::collective
