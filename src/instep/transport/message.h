#pragma once

#include <vector>

#include "instep/transport/call.h"
#include "instep/transport/channel.h"

namespace instep::transport {

class Peers;

// The start of every message. The receiver compares it with its own call.
struct alignas(64) MessageHeader {
  enum class Purpose : uint8_t {
    kCollective,
    // Some of an array that was sent.
    kParcel,
    // These two arrange for an array to go from device to device.
    kOffer,
    kAcceptance,
  };

  uint64_t signature;
  uint32_t payload_size;
  Purpose purpose;
  FixedText<304> description;
  FixedText<192> line;

  void fill(uint64_t call_signature, const Call& call, Purpose why = Purpose::kCollective,
            size_t payload = 0);
  // Makes every replica raise if the sender is in another call.
  void verify(uint64_t call_signature, const Call& call, int sender, Peers& peers) const;
  [[noreturn]] void raise_for(const Call& call, int sender, Peers& peers) const;
};

// A message that came before its receiver asked for it.
struct Letter {
  MessageHeader header;
  std::vector<std::byte> payload;
};

inline size_t payload_bytes(int replicas) {
  return message_bytes(replicas) - sizeof(MessageHeader);
}

}  // namespace instep::transport
