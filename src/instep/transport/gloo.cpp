#include "instep/transport/gloo.h"

#include <condition_variable>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>

#include <ATen/ops/empty.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace instep::transport {
namespace {

using Clock = std::chrono::steady_clock;

// Often enough that a peer's status is fresh when a wait is diagnosed.
constexpr auto kHeartbeat = std::chrono::milliseconds(250);
constexpr auto kLongestFarewell = std::chrono::seconds(3);

struct alignas(64) Envelope {
  enum class Kind : uint8_t {
    kMessage,
    kStatus,
    // A status after which nothing follows. Each side answers the other's with its own.
    kFarewell,
  };

  Kind kind;
  // How many of the peer's messages the sender has popped.
  uint64_t popped;
};

Envelope& envelope_of(const at::Tensor& packet) {
  return *static_cast<Envelope*>(packet.data_ptr());
}

std::byte* body_of(const at::Tensor& packet) {
  return static_cast<std::byte*>(packet.data_ptr()) + sizeof(Envelope);
}

at::Tensor make_packet(size_t body_bytes) {
  return at::empty({static_cast<int64_t>(sizeof(Envelope) + body_bytes)}, at::kByte);
}

// Gloo's waits can be neither polled nor interrupted, so a thread in each direction does them. They
// own the link with the channel, since a cut cable can leave them inside Gloo when the job ends.
struct Link {
  c10::intrusive_ptr<c10d::Backend> gloo;
  std::shared_ptr<Segment> own;
  int peer = 0;

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<at::Tensor> outgoing;
  std::deque<at::Tensor> incoming;
  uint64_t popped = 0;
  uint64_t popped_by_peer = 0;
  bool is_closing = false;
  bool has_ended = false;
  Status peer_status;
  Clock::time_point last_heard = Clock::now();

  size_t capacity() const { return message_bytes(gloo->getSize()); }

  at::Tensor next_to_send(uint64_t acknowledged) {
    std::unique_lock lock(mutex);
    changed.wait_for(lock, kHeartbeat,
                     [&] { return !outgoing.empty() || is_closing || popped > acknowledged; });
    at::Tensor packet;
    if (outgoing.empty()) {
      packet = make_packet(sizeof(Status));
      const Status status = own->status();
      std::memcpy(body_of(packet), &status, sizeof(status));
      envelope_of(packet).kind = is_closing ? Envelope::Kind::kFarewell : Envelope::Kind::kStatus;
    } else {
      packet = std::move(outgoing.front());
      outgoing.pop_front();
      envelope_of(packet).kind = Envelope::Kind::kMessage;
    }
    envelope_of(packet).popped = popped;
    return packet;
  }

  void keep_sending() {
    for (Envelope last{}; last.kind != Envelope::Kind::kFarewell;) {
      std::vector packets{next_to_send(last.popped)};
      last = envelope_of(packets[0]);
      gloo->send(packets, peer, /*tag=*/0)->wait();
    }
  }

  void keep_receiving() {
    for (Envelope last{}; last.kind != Envelope::Kind::kFarewell;) {
      std::vector packets{
          make_packet(capacity())};  // Gloo takes a message shorter than the buffer.
      gloo->recv(packets, peer, /*tag=*/0)->wait();
      last = envelope_of(packets[0]);
      {
        const std::scoped_lock lock(mutex);
        last_heard = Clock::now();
        popped_by_peer = last.popped;
        if (last.kind == Envelope::Kind::kMessage) {
          incoming.push_back(packets[0]);
        } else {
          std::memcpy(&peer_status, body_of(packets[0]), sizeof(Status));
        }
      }
      own->ring();
    }
  }

  void end(bool was_broken) {
    const std::scoped_lock lock(mutex);
    if (was_broken && !peer_status.is_final()) peer_status.state = Status::State::kDead;
    is_closing = has_ended = true;
    changed.notify_all();
  }
};

class GlooChannel final : public Channel {
 public:
  GlooChannel(std::shared_ptr<Link> link, std::chrono::duration<double> patience)
      : link_(std::move(link)), patience_(patience) {
    std::thread([link = link_] {
      try {
        link->keep_sending();
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the receiver sees it too.
      }
    }).detach();
    std::thread([link = link_] {
      try {
        link->keep_receiving();
        link->end(/*was_broken=*/false);
      } catch (const std::exception&) {
        link->end(/*was_broken=*/true);
      }
    }).detach();
  }

  std::byte* room() override {
    const std::scoped_lock lock(link_->mutex);
    if (sent_ - link_->popped_by_peer >= kMessagesInFlight) return nullptr;
    if (!draft_.defined()) draft_ = make_packet(link_->capacity());
    return body_of(draft_);
  }

  void send(size_t bytes) override {
    draft_.unsafeGetTensorImpl()->set_sizes_contiguous(
        {static_cast<int64_t>(sizeof(Envelope) + bytes)});
    const std::scoped_lock lock(link_->mutex);
    link_->outgoing.push_back(std::exchange(draft_, {}));
    ++sent_;
    link_->changed.notify_all();
  }

  const std::byte* peek() override {
    const std::scoped_lock lock(link_->mutex);
    return link_->incoming.empty() ? nullptr : body_of(link_->incoming.front());
  }

  void pop() override {
    const std::scoped_lock lock(link_->mutex);
    link_->incoming.pop_front();
    ++link_->popped;
    link_->changed.notify_all();
  }

  Status status() override {
    const std::scoped_lock lock(link_->mutex);
    Status status = link_->peer_status;
    if (!status.is_final() && Clock::now() - link_->last_heard > patience_)
      status.state = Status::State::kSilent;
    return status;
  }

  void close() override {
    std::unique_lock lock(link_->mutex);
    link_->is_closing = true;
    link_->changed.notify_all();
    // For as long as the peer answers: it may still be taking the last messages.
    while (!link_->has_ended && Clock::now() - link_->last_heard < kLongestFarewell) {
      link_->changed.wait_for(lock, kHeartbeat);
    }
  }

 private:
  std::shared_ptr<Link> link_;
  std::chrono::duration<double> patience_;
  at::Tensor draft_;
  uint64_t sent_ = 0;
};

}  // namespace

std::unique_ptr<Channel> gloo_channel(const c10::intrusive_ptr<c10d::Backend>& gloo,
                                      std::shared_ptr<Segment> own, int peer,
                                      std::chrono::duration<double> patience) {
  auto link = std::make_shared<Link>();
  link->gloo = gloo;
  link->own = std::move(own);
  link->peer = peer;
  return std::make_unique<GlooChannel>(std::move(link), patience);
}

}  // namespace instep::transport
