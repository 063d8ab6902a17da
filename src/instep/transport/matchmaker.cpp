#include "instep/transport/matchmaker.h"

#include <algorithm>
#include <cstring>

namespace instep::transport {
namespace {

using Purpose = MessageHeader::Purpose;

void collect_all_letters(Peers& peers) {
  for (int peer = 0; peer < peers.size(); ++peer) peers.collect_letters(peer);
}

void post(Peers& peers, const Call& call, Purpose purpose, const Matchmaker::Wish& wish) {
  Channel& channel = peers.channel(wish.peer);
  peers.wait(call, [&] {
    collect_all_letters(peers);
    return channel.room() ? Peers::Ordinals() : Peers::Ordinals{wish.peer};
  });
  std::byte* message = channel.room();
  // No call that expects the array itself has this signature.
  reinterpret_cast<MessageHeader*>(message)->fill(0, call, purpose, sizeof(Label));
  std::memcpy(message + sizeof(MessageHeader), &wish.label, sizeof(Label));
  channel.send(sizeof(MessageHeader) + sizeof(Label));
}

std::optional<Letter> take_letter(Peers& peers, int peer, Purpose purpose) {
  std::deque<Letter>& letters = peers.letters_from(peer);
  const auto found = std::ranges::find_if(
      letters, [&](const Letter& each) { return each.header.purpose == purpose; });
  if (found == letters.end()) return std::nullopt;
  Letter letter = std::move(*found);
  letters.erase(found);
  return letter;
}

// Raises if the peer's next move is one that cannot end before this replica's call does.
void expect_letter(Peers& peers, const Call& call, int peer, bool is_from_sender) {
  const size_t known = peers.letters_from(peer).size();
  const MessageHeader* collective = peers.collect_letters(peer);
  const std::deque<Letter>& letters = peers.letters_from(peer);
  if (letters.size() != known) return;
  if (is_from_sender && known > 0 && letters.front().header.purpose == Purpose::kParcel)
    letters.front().header.raise_for(call, peer, peers);
  if (collective) collective->raise_for(call, peer, peers);
}

}  // namespace

std::optional<Matchmaker::Match> Matchmaker::find_match(Peers& peers,
                                                        const std::optional<Wish>& send) {
  collect_all_letters(peers);
  if (send && take_letter(peers, send->peer, Purpose::kAcceptance)) {
    has_offered_ = false;
    return Match{.wish = *send};
  }
  // One whose own offer is open accepts only those of lower ordinals, so no circle can form.
  for (int peer = 0; peer < (send ? peers.ordinal() : peers.size()); ++peer) {
    const std::optional<Letter> offer = take_letter(peers, peer, Purpose::kOffer);
    if (!offer) continue;
    Match match{.wish = {.peer = peer}, .offer = offer->header};
    std::memcpy(&match.wish.label, offer->payload.data(), sizeof(Label));
    return match;
  }
  return std::nullopt;
}

Matchmaker::Match Matchmaker::next(Peers& peers, const Call& call, std::optional<Wish> send,
                                   std::span<const Wish> receives) {
  peers.check();
  // In a rehearsal, one who is absent does as it is asked.
  if (send && !peers.is_present(send->peer)) return {.wish = *send};
  for (const Wish& wish : receives) {
    if (!peers.is_present(wish.peer)) return {.wish = wish, .offer = MessageHeader{}};
  }
  if (send && !std::exchange(has_offered_, true)) post(peers, call, Purpose::kOffer, *send);
  std::optional<Match> match;
  peers.wait(call, [&] {
    Peers::Ordinals late;
    if (!match) match = find_match(peers, send);
    if (match) return late;
    for (const Wish& wish : send ? std::span(&*send, 1) : receives) {
      expect_letter(peers, call, wish.peer, !send);
      late.push_back(wish.peer);
    }
    return late;
  });
  const Match& found = match.value();  // NOLINT(bugprone-unchecked-optional-access): waited for.
  if (found.offer) post(peers, call, Purpose::kAcceptance, found.wish);
  return found;
}

}  // namespace instep::transport
