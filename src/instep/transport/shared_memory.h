#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <sys/types.h>

#include "instep/base/file_descriptor.h"
#include "instep/transport/channel.h"

namespace instep::transport {

// One replica's shared memory: its status, its bell and its outgoing messages.
//
// It is an anonymous file that peers open through /proc. So only the same user can, it takes no
// room in /dev/shm, and the kernel frees it however the processes end.
class Segment {
 public:
  struct Address {
    pid_t process;
    int descriptor;
  };

  // Makes this replica's.
  explicit Segment(int replicas);
  // Opens a peer's.
  Segment(int replicas, Address address);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  Address address() const { return address_; }
  bool is_owner_alive() const;

  // One writer at a time.
  void publish(const Status& status);
  Status status() const;

  void ring();
  // Sleeps until the bell rings, unless `is_ready` by the time that a ring could be heard.
  void sleep(std::chrono::milliseconds longest, const std::function<bool()>& is_ready);

  struct Queue;
  Queue& queue_to(int ordinal) const;
  std::byte* message(int ordinal, uint64_t number) const;

 private:
  struct Header;

  size_t queue_bytes() const;
  size_t total_bytes() const;
  void map();
  Header& header() const { return *reinterpret_cast<Header*>(memory_); }

  int replicas_;
  FileDescriptor file_;
  Address address_;
  std::byte* memory_ = nullptr;
};

std::unique_ptr<Channel> shared_memory_channel(std::shared_ptr<Segment> own, int own_ordinal,
                                               Segment::Address peer, int peer_ordinal,
                                               int replicas);

}  // namespace instep::transport
