#pragma once

#include "instep/transport/exchange.h"

namespace instep::transport {

// A device runs one program at a time, so the two that an array goes between must both choose that
// transfer as their next. Here their hosts do: a sender makes an offer, and any replica that is
// waiting here accepts it, whether or not it has asked for the array yet.
class Matchmaker {
 public:
  struct Wish {
    int peer = 0;
    Label label;
  };

  struct Match {
    Wish wish;
    // That of the peer's offer. Nothing if this replica is the sender.
    std::optional<MessageHeader> offer;
  };

  // Waits for the next transfer. `send` must be given again until it has been matched. Without
  // one, there must be `receives`.
  Match next(Peers& peers, const Call& call, std::optional<Wish> send,
             std::span<const Wish> receives);

 private:
  std::optional<Match> find_match(Peers& peers, const std::optional<Wish>& send);

  bool has_offered_ = false;
};

}  // namespace instep::transport
