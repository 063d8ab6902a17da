#include "instep/transport/algorithms.h"

#include <algorithm>
#include <cstring>

#include "instep/base/key.h"
#include "instep/transport/exchange.h"
#include "instep/transport/message.h"
#include "instep/transport/reduce.h"

namespace instep::transport {
namespace {

// Below this, a second round costs more than reducing everything on every replica.
constexpr int64_t kSmallAllReduceBytes = 32 << 10;

// One array's share of a collective, seen as parts of equal length. The last may be short.
struct Transfer {
  Buffer input;
  Buffer output;
  int64_t part;
};

// Every collective is this pattern: in each round, each member sends every other one message, and
// receives one from each.
struct Pattern {
  // Rank r is sent part r of the input, and not all of it.
  bool splits = false;
  // What rank r sends becomes part r of the output.
  bool joins = false;
  bool reduces = false;
  // If not empty, the one rank from which each takes data.
  std::span<const int64_t> sources;
};

// The elements [start, start + count) of one transfer's part, at `place` in a message.
struct Piece {
  const Transfer* transfer;
  int64_t start;
  int64_t count;
  size_t place;

  std::span<std::byte> within(const Buffer& buffer, int64_t part_index) const {
    const int64_t width = byte_size(buffer.dtype);
    const int64_t first = std::min(part_index * transfer->part + start, buffer.count);
    return {buffer.data + first * width,
            static_cast<size_t>(std::min(count, buffer.count - first) * width)};
  }
};

class Rounds {
 public:
  Rounds(Peers& peers, const Call& call)
      : peers_(peers),
        call_(call),
        signature_(stable_hash(call.description)),
        rank_(std::ranges::find(call.members, peers.ordinal()) - call.members.begin()) {
    for (int64_t step = 1; step < size(); ++step) {
      if (const int64_t rank = (rank_ + step) % size(); is_present(rank)) others_.push_back(rank);
    }
  }

  int64_t rank() const { return rank_; }
  int64_t size() const { return std::ssize(call_.members); }

  bool are_all_present() const { return std::ssize(others_) + 1 == size(); }

  // Small arrays share a round. There is always one, in which the calls are compared.
  void stream(std::span<const Transfer> transfers, const Pattern& pattern) {
    const size_t capacity = payload_bytes(peers_.size());
    c10::SmallVector<Piece, 4> pieces;
    size_t used = 0;
    for (const Transfer& transfer : transfers) {
      const int64_t width = byte_size(transfer.input.dtype);
      for (int64_t start = 0; start < transfer.part;) {
        if (used == capacity) {
          round(pieces, std::exchange(used, 0), pattern);
          pieces.clear();
        }
        const int64_t count =
            std::min(transfer.part - start, static_cast<int64_t>(capacity - used) / width);
        pieces.push_back({.transfer = &transfer, .start = start, .count = count, .place = used});
        used += (count * width + 63) / 64 * 64;
        start += count;
      }
    }
    round(pieces, used, pattern);
  }

 private:
  Channel& channel(int64_t rank) const { return peers_.channel(call_.members[rank]); }

  bool is_present(int64_t rank) const { return peers_.is_present(call_.members[rank]); }

  // The rank whose data counts as this one's.
  int64_t stand_in_for(int64_t rank) const {
    if (rank < 0 || is_present(rank)) return rank;
    int64_t first = 0;
    while (!is_present(first)) ++first;
    return first;
  }

  template <class IsReady>
  void wait_for_all(const IsReady& is_ready) {
    peers_.wait(call_, [&] {
      Peers::Ordinals late;
      for (int64_t rank = 0; rank < size(); ++rank) {
        if (rank != rank_ && is_present(rank) && !is_ready(rank))
          late.push_back(static_cast<int>(call_.members[rank]));
      }
      return late;
    });
  }

  void round(std::span<const Piece> pieces, size_t bytes, const Pattern& pattern) {
    wait_for_all([&](int64_t rank) { return channel(rank).room() != nullptr; });
    for (const int64_t rank : others_) send(rank, pieces, bytes, pattern);
    // A mismatch must be found as it arrives, though other members may never come.
    wait_for_all([&](int64_t rank) {
      const auto* header = reinterpret_cast<const MessageHeader*>(channel(rank).peek());
      if (header) header->verify(signature_, call_, static_cast<int>(call_.members[rank]), peers_);
      return header != nullptr;
    });
    for (const Piece& piece : pieces) receive(piece, pattern);
    for (const int64_t rank : others_) channel(rank).pop();
  }

  void send(int64_t rank, std::span<const Piece> pieces, size_t bytes, const Pattern& pattern) {
    std::byte* message = channel(rank).room();
    reinterpret_cast<MessageHeader*>(message)->fill(signature_, call_);
    if (!pattern.sources.empty() && stand_in_for(pattern.sources[rank]) != rank_)
      return channel(rank).send(sizeof(MessageHeader));
    for (const Piece& piece : pieces) {
      std::ranges::copy(piece.within(piece.transfer->input, pattern.splits ? rank : 0),
                        message + sizeof(MessageHeader) + piece.place);
    }
    channel(rank).send(sizeof(MessageHeader) + bytes);
  }

  void receive(const Piece& piece, const Pattern& pattern) {
    const auto& [input, output, part] = *piece.transfer;
    c10::SmallVector<const std::byte*, 8> from;
    for (int64_t place = 0; place < size(); ++place) {
      const int64_t rank = stand_in_for(place);
      from.push_back(rank == rank_ ? piece.within(input, pattern.splits ? rank : 0).data()
                                   : channel(rank).peek() + sizeof(MessageHeader) + piece.place);
    }
    const auto take = [&](int64_t rank, std::span<std::byte> to) {
      if (rank < 0) {
        std::ranges::fill(to, std::byte{0});
      } else if (to.data() != from[rank]) {
        std::copy_n(from[rank], to.size(), to.data());
      }
    };
    if (pattern.joins) {
      for (int64_t rank = 0; rank < size(); ++rank) take(rank, piece.within(output, rank));
    } else if (const auto to = piece.within(output, 0); pattern.reduces) {
      reduce(call_.op, output.dtype, from, to.data(), std::ssize(to) / byte_size(output.dtype));
    } else {
      take(pattern.sources[rank_], to);
    }
  }

  Peers& peers_;
  const Call& call_;
  uint64_t signature_;
  int64_t rank_;
  // From the next rank on, so that not all send to one at once.
  c10::SmallVector<int64_t, 8> others_;
};

using Transfers = c10::SmallVector<Transfer, 4>;

Transfers transfers_of(const Call& call, int64_t parts) {
  Transfers transfers;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    transfers.push_back(
        {call.inputs[i], call.outputs[i], (call.inputs[i].count + parts - 1) / parts});
  }
  return transfers;
}

// Each rank reduces one part, and then all gather the parts.
void all_reduce_by_parts(Rounds& rounds, const Call& call) {
  Transfers scattered = transfers_of(call, rounds.size());
  Transfers gathered = scattered;
  for (size_t i = 0; i < scattered.size(); ++i) {
    Buffer& own = scattered[i].output;
    const int64_t first = std::min(rounds.rank() * scattered[i].part, own.count);
    own = {own.dtype, own.data + first * byte_size(own.dtype),
           std::min(scattered[i].part, own.count - first)};
    gathered[i].input = own;
  }
  rounds.stream(scattered, {.splits = true, .reduces = true});
  rounds.stream(gathered, {.joins = true});
}

int64_t total_bytes(std::span<const Buffer> buffers) {
  int64_t bytes = 0;
  for (const Buffer& buffer : buffers) bytes += buffer.count * byte_size(buffer.dtype);
  return bytes;
}

}  // namespace

void run(Peers& peers, const Call& call) {
  peers.check();
  if (call.kind == Kind::kExchange) return exchange(peers, call);
  Rounds rounds(peers, call);
  switch (call.kind) {
    case Kind::kAllReduce:
      if (rounds.size() > 2 && rounds.are_all_present() &&
          total_bytes(call.inputs) > kSmallAllReduceBytes)
        return all_reduce_by_parts(rounds, call);
      return rounds.stream(transfers_of(call, 1), {.reduces = true});
    case Kind::kAllGather:
      return rounds.stream(transfers_of(call, 1), {.joins = true});
    case Kind::kReduceScatter:
      return rounds.stream(transfers_of(call, rounds.size()), {.splits = true, .reduces = true});
    case Kind::kAllToAll:
      return rounds.stream(transfers_of(call, rounds.size()), {.splits = true, .joins = true});
    case Kind::kFetch:
      return rounds.stream(transfers_of(call, 1), {.sources = call.route});
    default:
      return rounds.stream({}, {});
  }
}

}  // namespace instep::transport
