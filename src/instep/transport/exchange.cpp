#include "instep/transport/exchange.h"

#include <algorithm>
#include <deque>
#include <map>
#include <ranges>

#include "instep/base/key.h"
#include "instep/transport/message.h"

namespace instep::transport {
namespace {

// What is left of one array. Even an empty one takes a message.
struct Parcel {
  std::span<std::byte> bytes;
  uint64_t signature;
};

using Parcels = std::map<int, std::deque<Parcel>>;

Parcels parcels_of(std::span<const Buffer> buffers, std::span<const int64_t> route) {
  Parcels parcels;
  for (size_t i = 0; i < buffers.size(); ++i) {
    const auto& [dtype, data, count] = buffers[i];
    parcels[static_cast<int>(route[2 * i])].push_back(
        {.bytes = {data, static_cast<size_t>(count * byte_size(dtype))},
         .signature = KeyHash()(std::array{static_cast<int64_t>(dtype), count, route[2 * i + 1]})});
  }
  return parcels;
}

// Takes up to one message's worth from the first parcel.
std::span<std::byte> take(std::deque<Parcel>& parcels, size_t capacity) {
  std::span<std::byte>& bytes = parcels.front().bytes;
  const auto taken = bytes.first(std::min(capacity, bytes.size()));
  bytes = bytes.subspan(taken.size());
  if (bytes.empty()) parcels.pop_front();
  return taken;
}

void deliver_to_self(std::deque<Parcel> sent, std::deque<Parcel> received, Peers& peers,
                     const Call& call) {
  if (!std::ranges::equal(sent, received, {}, &Parcel::signature, &Parcel::signature)) {
    peers.raise(text("Replica ", peers.ordinal(), " does not receive what it sends itself in ",
                     describe(call), "."));
  }
  for (size_t i = 0; i < sent.size(); ++i)
    std::ranges::copy(sent[i].bytes, received[i].bytes.begin());
}

}  // namespace

void exchange(Peers& peers, const Call& call) {
  Parcels outgoing = parcels_of(call.inputs, call.route);
  Parcels incoming = parcels_of(call.outputs, call.route.subspan(2 * call.inputs.size()));
  deliver_to_self(std::exchange(outgoing[peers.ordinal()], {}),
                  std::exchange(incoming[peers.ordinal()], {}), peers, call);
  const auto is_absent = [&](const auto& entry) { return !peers.is_present(entry.first); };
  for (const auto& entry : incoming | std::views::filter(is_absent)) {
    for (const Parcel& parcel : entry.second) std::ranges::fill(parcel.bytes, std::byte{0});
  }
  std::erase_if(incoming, is_absent);
  std::erase_if(outgoing, is_absent);
  const size_t capacity = payload_bytes(peers);

  bool has_moved = false;
  const auto advance = [&] {
    Peers::Ordinals late;
    for (auto& [peer, parcels] : incoming) {
      while (!parcels.empty()) {
        const std::byte* message = peers.channel(peer).peek();
        if (!message) break;
        reinterpret_cast<const MessageHeader*>(message)->verify(parcels.front().signature, call,
                                                                peer, peers);
        const auto bytes = take(parcels, capacity);
        std::copy_n(message + sizeof(MessageHeader), bytes.size(), bytes.begin());
        peers.channel(peer).pop();
        has_moved = true;
      }
      if (!parcels.empty()) late.push_back(peer);
    }
    for (auto& [peer, parcels] : outgoing) {
      while (!parcels.empty()) {
        std::byte* message = peers.channel(peer).room();
        if (!message) break;
        reinterpret_cast<MessageHeader*>(message)->fill(parcels.front().signature, call);
        const auto bytes = take(parcels, capacity);
        std::ranges::copy(bytes, message + sizeof(MessageHeader));
        peers.channel(peer).send(sizeof(MessageHeader) + bytes.size());
        has_moved = true;
      }
      if (!parcels.empty()) late.push_back(peer);
    }
    return late;
  };
  // Any progress ends a wait, so that a long transfer is not taken for a stall.
  while (!advance().empty()) {
    has_moved = false;
    peers.wait(call, [&] {
      const Peers::Ordinals late = advance();
      return has_moved ? Peers::Ordinals() : late;
    });
  }
}

}  // namespace instep::transport
