#include "instep/transport/message.h"

#include "instep/transport/peers.h"

namespace instep::transport {

void MessageHeader::fill(uint64_t call_signature, const Call& call, Purpose why, size_t payload) {
  signature = call_signature;
  payload_size = static_cast<uint32_t>(payload);
  purpose = why;
  description.assign(call.description);
  // The end of a long path says the most.
  const std::string_view place = *call.line;
  line.assign(place.substr(place.size() - std::min(place.size(), line.letters.size() - 1)));
}

void MessageHeader::verify(uint64_t call_signature, const Call& call, int sender,
                           Peers& peers) const {
  if (signature != call_signature) raise_for(call, sender, peers);
}

void MessageHeader::raise_for(const Call& call, int sender, Peers& peers) const {
  const std::string place(line.view());
  std::array sides{text("  replica ", peers.ordinal(), " called ", describe(call), "\n"),
                   text("  replica ", sender, " called ",
                        describe({.description = description.view(), .line = &place}), "\n")};
  if (sender < peers.ordinal()) std::swap(sides[0], sides[1]);
  peers.raise(text("The replicas disagree on a collective:\n", sides[0], sides[1],
                   "Every member of a group must make the same calls in the same order, with the "
                   "same shapes and dtypes.",
                   peers.rule()));
}

}  // namespace instep::transport
