#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace instep::transport {

// Text in memory that processes share. It is cut to fit.
template <size_t kSize>
struct FixedText {
  std::array<char, kSize> letters{};

  void assign(std::string_view words) { letters[words.copy(letters.data(), kSize - 1)] = '\0'; }
  std::string_view view() const {
    const std::string_view all(letters.data(), kSize);
    return all.substr(0, all.find('\0'));
  }
};

// What a replica tells its peers about itself.
struct Status {
  enum class State : uint8_t {
    kRunning,
    // It has waited a while for `waiting_for`, in the call that `words` describe.
    kWaiting,
    // It ended normally.
    kLeft,
    // It will run no more collectives, for the reason in `words`.
    kFailed,
    // These two are what a channel finds; nobody says them.
    kDead,
    kSilent,
  };

  State state = State::kRunning;
  int32_t waiting_for = -1;
  // Tells one wait from the next.
  uint64_t wait_id = 0;
  // How long it has waited, which shows that it is still awake.
  double waited_seconds = 0;
  FixedText<2032> words;

  bool is_final() const { return state >= State::kLeft; }
};

// An ordered, bounded, two-way line to one peer. No method blocks; when something arrives or room
// is freed, the replica's bell rings. Messages are made and read in place.
class Channel {
 public:
  virtual ~Channel() = default;

  // Room for the next message, or null while the peer is too far behind.
  virtual std::byte* room() = 0;
  virtual void send(size_t bytes) = 0;
  // The peer's next message, or null.
  virtual const std::byte* peek() = 0;
  virtual void pop() = 0;

  // A final status is never seen before the messages that preceded it.
  virtual Status status() = 0;
  // Called once this replica's own status is final. Returns when the peer has all that was sent.
  virtual void close() {}
};

// How many messages may be under way in each direction. Two let a round overlap the one before.
inline constexpr uint64_t kMessagesInFlight = 2;

// The size of a message in a job of that many replicas. A replica's buffers stay near 4 MiB.
constexpr size_t message_bytes(int replicas) {
  size_t bytes = size_t{256} << 10U;
  while (bytes > (size_t{16} << 10U) && bytes * kMessagesInFlight * replicas > (size_t{4} << 20U))
    bytes /= 2;
  return bytes;
}

}  // namespace instep::transport
