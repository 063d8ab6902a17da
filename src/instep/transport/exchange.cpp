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
         .signature = Label{dtype, count, route[2 * i + 1]}.signature()});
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

// One message's worth, if that has come.
bool receive_some(std::deque<Parcel>& parcels, int peer, Peers& peers, const Call& call) {
  const auto accept = [&](const MessageHeader& header, const std::byte* payload) {
    header.verify(parcels.front().signature, call, peer, peers);
    const auto bytes = take(parcels, payload_bytes(peers.size()));
    std::copy_n(payload, bytes.size(), bytes.begin());
  };
  if (std::deque<Letter>& letters = peers.letters_from(peer); !letters.empty()) {
    accept(letters.front().header, letters.front().payload.data());
    letters.pop_front();
    return true;
  }
  const std::byte* message = peers.channel(peer).peek();
  if (!message) return false;
  accept(*reinterpret_cast<const MessageHeader*>(message), message + sizeof(MessageHeader));
  peers.channel(peer).pop();
  return true;
}

void deliver_to_self(std::deque<Parcel> sent, std::deque<Parcel> received, Peers& peers,
                     const Call& call) {
  if (!std::ranges::equal(sent, received, {}, &Parcel::signature, &Parcel::signature)) {
    peers.raise(unmatched_by_self(call, peers.ordinal()));
  }
  for (size_t i = 0; i < sent.size(); ++i)
    std::ranges::copy(sent[i].bytes, received[i].bytes.begin());
}

}  // namespace

std::string unmatched_by_self(const Call& call, int ordinal) {
  return text("Replica ", ordinal, " does not receive what it sends itself in ", describe(call),
              ".");
}

uint64_t Label::signature() const {
  return KeyHash()(std::array{static_cast<int64_t>(dtype), count, tag});
}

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
  const size_t capacity = payload_bytes(peers.size());

  bool has_moved = false;
  const auto advance = [&] {
    Peers::Ordinals late;
    for (auto& [peer, parcels] : incoming) {
      while (!parcels.empty() && receive_some(parcels, peer, peers, call)) has_moved = true;
      if (!parcels.empty()) late.push_back(peer);
    }
    for (auto& [peer, parcels] : outgoing) {
      while (!parcels.empty()) {
        std::byte* message = peers.channel(peer).room();
        if (!message) break;
        const uint64_t signature = parcels.front().signature;
        const auto bytes = take(parcels, capacity);
        reinterpret_cast<MessageHeader*>(message)->fill(
            signature, call, MessageHeader::Purpose::kParcel, bytes.size());
        std::ranges::copy(bytes, message + sizeof(MessageHeader));
        peers.channel(peer).send(sizeof(MessageHeader) + bytes.size());
        has_moved = true;
      }
      if (!parcels.empty()) late.push_back(peer);
    }
    // Otherwise two replicas that send before they receive would wait for each other.
    for (int peer = 0; !late.empty() && peer < peers.size(); ++peer) {
      if (!incoming.contains(peer) || incoming[peer].empty()) peers.collect_letters(peer);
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
